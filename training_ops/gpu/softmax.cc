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
  FOR_ROW(j) largest = LARGER(largest, x[start + j]);
  COMBINE_ROW(largest, LARGER);
  T rest = 0, ties = 0;
  FOR_ROW(j) {
    const T shifted = x[start + j] - largest;
    if (shifted == 0) ties += 1; else rest += exp(shifted);
  }
  COMBINE_ROW(rest, PLUS);
  COMBINE_ROW(ties, PLUS);
  rest += ties - 1;
)";

Kernel Softmax(KernelContext& context, KernelCache& cache) {
  const int64_t size = LayOutSoftmax(context);
  Launch launch(cache, "Softmax");
  launch.Type("T", context.input(0).dtype)
      .Pointer("x", Operand::Input(context, 0))
      .Pointer("y", Operand::Output(context, 0));
  launch.Define("RESULT(shifted)", context.call().op == "Softmax" ? "exp(shifted) / (1 + rest)"
                                                                  : "(shifted) - log1p(rest)");
  return ForRows(
      launch, context.input(0).count() / size, size,
      std::string(kRowStatistics) + "FOR_ROW(j) y[start + j] = RESULT(x[start + j] - largest);");
}

// Declares the arguments that the forward and backward kernels of cross-entropy share.
Launch WithLabels(KernelContext& context, KernelCache& cache, const char* title) {
  Launch launch(cache, title);
  launch.Type("T", context.input(0).dtype)
      .Pointer("x", Operand::RowMajor(context, 0))
      .Pointer("labels", Operand::RowMajor(context, 1));
  return launch.Number("ignored",
                       Tensor::Integer(context.call().attributes.Get<int64_t>("ignore_index")));
}

Kernel CrossEntropy(KernelContext& context, KernelCache& cache) {
  const Dims shape = context.input(0).shape;
  Launch launch = WithLabels(context, cache, "CrossEntropy");
  launch.Pointer("losses", Operand::Output(context, 0))
      .Pointer("statistics", Operand::Output(context, 1));
  launch.MayFail(context, [classes = shape[1]](int64_t label) {
    return Error(ErrorKind::kOutOfRange,
                 Format("Target {} is out of bounds for {} classes", label, classes));
  });
  return ForRows(launch, shape[0], shape[1], std::string(kRowStatistics) + R"(
    if (any_row < rows && member == 0) {
      const i64 label = labels[row];
      const bool counts = label != ignored && label >= 0 && label < size;
      if (!counts && label != ignored) FAIL(label);
      losses[row] = counts ? log1p(rest) - (x[start + label] - largest) : 0;
      statistics[2 * row] = counts ? largest : 0;
      statistics[2 * row + 1] = counts ? 1 / (1 + rest) : 0;
    })");
}

// The forward kernel has already checked the labels.
Kernel CrossEntropyGrad(KernelContext& context, KernelCache& cache) {
  Launch launch = WithLabels(context, cache, "CrossEntropyGrad");
  launch.Pointer("statistics", Operand::RowMajor(context, 2))
      .Pointer("dy", Operand::Input(context, 3))
      .Pointer("dx", Operand::Output(context, 0));
  launch.Size("classes", context.input(0).shape[1]).Size("dy_stride", context.input(3).strides[0]);
  context.AllowInPlace(0, 0);
  return launch.ForEach(context.output(0).count(), R"(
    const I row = i / classes;
    const T slope = dy[row * dy_stride];
    const T share = exp(x[i] - statistics[2 * row]) * (slope * statistics[2 * row + 1]);
    dx[i] = labels[row] == ignored ? 0 : labels[row] == i % classes ? share - slope : share;)");
}

}  // namespace

void AddSoftmaxKernels(KernelTable& table) {
  table["Softmax"] = table["LogSoftmax"] = {Softmax, OfFloats};
  table["ortt::CrossEntropy"] = {CrossEntropy, OfFloats};
  table["ortt::CrossEntropyGrad"] = {CrossEntropyGrad, OfFloats};
}

}  // namespace ortt::gpu
