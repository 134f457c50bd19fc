// Softmax, log-softmax and cross-entropy, with a team of lanes for each row.
#include "training_ops/common/layouts.h"
#include "training_ops/gpu/kernels.h"
#include "training_ops/gpu/reduction.h"

namespace ortt::gpu {
namespace {

// `rest` is the sum of the exponentials without the 1 that the largest element contributes, so that
// a loss near zero stays accurate.
constexpr const char* kRowStatistics = R"(
  const I start = row * row_size;
  T largest = -ENDLESS;
  FOR_ROW(j) {
    const T value = GET(x, start + j);
    largest = LARGER(largest, value);
  }
  COMBINE_ROW(largest, LARGER);
  T rest = 0, ties = 0;
  FOR_ROW(j) {
    const T shifted = GET(x, start + j) - largest;
    if (shifted == 0) ties += 1; else rest += exp(shifted);
  }
  COMBINE_ROW(rest, PLUS);
  COMBINE_ROW(ties, PLUS);
  rest += ties - 1;
)";

Kernel Softmax(KernelContext& context, KernelCache& cache) {
  const int64_t size = LayOutSoftmax(context);
  Launch launch(cache, "Softmax");
  launch.Type("T", Working(context.input(0).dtype))
      .Floats("x", Operand::Input(context, 0))
      .Floats("y", Operand::Output(context, 0));
  launch.Define("RESULT(shifted)", context.call().op == "Softmax" ? "exp(shifted) / (1 + rest)"
                                                                  : "(shifted) - log1p(rest)");
  return ForRows(launch, context.input(0).count() / size, size,
                 std::string(kRowStatistics) +
                     "FOR_ROW(j) SET(y, start + j, RESULT(GET(x, start + j) - largest));");
}

Launch& DeclareLabels(KernelContext& context, Launch& launch, int input) {
  return launch.Pointer("labels", Operand::RowMajor(context, input))
      .Number("ignored", Tensor::Integer(context.call().attributes.Get<int64_t>("ignore_index")));
}

CheckError LabelError(int64_t classes) {
  return [classes](int64_t label) {
    return Error(ErrorKind::kOutOfRange,
                 Format("Target {} is out of bounds for {} classes", label, classes));
  };
}

// Declares the arguments that the forward and backward kernels of cross-entropy share.
Launch WithLabels(KernelContext& context, KernelCache& cache, const char* title) {
  Launch launch(cache, title);
  launch.Type("T", Working(context.input(0).dtype)).Floats("x", Operand::RowMajor(context, 0));
  return DeclareLabels(context, launch, 1);
}

Kernel CheckLabels(KernelContext& context, KernelCache& cache) {
  Launch launch(cache, "CheckLabels");
  const int64_t classes = context.call().attributes.Get<int64_t>("classes");
  DeclareLabels(context, launch, 0).Size("classes", classes).MayFail(context, LabelError(classes));
  return launch.ForEach(context.input(0).count(), R"(
    const i64 label = labels[i];
    if (label != ignored && (label < 0 || label >= classes)) FAIL(label);)");
}

Kernel CrossEntropy(KernelContext& context, KernelCache& cache) {
  const Dims shape = context.input(0).shape;
  Launch launch = WithLabels(context, cache, "CrossEntropy");
  launch.Floats("losses", Operand::Output(context, 0))
      .Floats("statistics", Operand::Output(context, 1));
  const bool is_checked = context.call().attributes.Flag("is_checked");
  if (!is_checked) launch.MayFail(context, LabelError(shape[1]));
  launch.Define("REFUSE(label)", is_checked ? "" : "FAIL(label)");
  return ForRows(launch, shape[0], shape[1], std::string(kRowStatistics) + R"(
    if (any_row < rows && member == 0) {
      const i64 label = labels[row];
      const bool counts = label != ignored && label >= 0 && label < size;
      if (!counts && label != ignored) REFUSE(label);
      SET(losses, row, counts ? log1p(rest) - (GET(x, start + label) - largest) : 0);
      SET(statistics, 2 * row, counts ? largest : 0);
      SET(statistics, 2 * row + 1, counts ? 1 / (1 + rest) : 0);
    })");
}

// The forward kernel has already checked the labels.
Kernel CrossEntropyGrad(KernelContext& context, KernelCache& cache) {
  Launch launch = WithLabels(context, cache, "CrossEntropyGrad");
  launch.Floats("statistics", Operand::RowMajor(context, 2))
      .Floats("dy", Operand::Input(context, 3))
      .Floats("dx", Operand::Output(context, 0));
  launch.Divisor("classes", context.input(0).shape[1])
      .Size("dy_stride", context.input(3).strides[0]);
  context.AllowInPlace(0, 0);
  return launch.ForEach(context.output(0).count(), R"(
    const I row = DIVIDE(i, classes);
    const T slope = GET(dy, row * dy_stride);
    const T share = exp(GET(x, i) - GET(statistics, 2 * row)) * (slope * GET(statistics, 2 * row + 1));
    SET(dx, i, labels[row] == ignored ? 0 : labels[row] == i - row * classes ? share - slope : share);)");
}

}  // namespace

void AddSoftmaxKernels(KernelTable& table) {
  table["Softmax"] = table["LogSoftmax"] = {Softmax, OfFloats, /*takes_halves=*/true};
  table["internal::CheckLabels"] = {CheckLabels};
  table["ortt::CrossEntropy"] = {CrossEntropy, OfFloats, /*takes_halves=*/true};
  table["ortt::CrossEntropyGrad"] = {CrossEntropyGrad, OfFloats, /*takes_halves=*/true};
}

}  // namespace ortt::gpu
