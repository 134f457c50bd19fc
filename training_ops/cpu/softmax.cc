// Softmax, log-softmax and cross-entropy, a row at a time.
#include <algorithm>
#include <cmath>

#include "training_ops/common/layouts.h"
#include "training_ops/cpu/items.h"
#include "training_ops/cpu/kernels.h"
#include "training_ops/simd/rows.h"

namespace ortt::cpu {
namespace {

constexpr int64_t kExpCost = 4;

// The logarithm of a row's `sum` of exponentials, to which the largest element contributes 1. If
// the other terms are tiny beside it, they are summed again without it and passed to log1p, so that
// a loss near zero stays accurate.
template <typename T>
T LogOfSum(const RowLoops<T>& loops, const T* x, int64_t size, T largest, T sum) {
  if (!(sum < 1 + T{0x1p-10})) return std::log(sum);
  const T* top = std::find(x, x + size - 1, largest);
  return std::log1p(loops.exponentiate(x, top - x, largest, 1, nullptr) +
                    loops.exponentiate(top + 1, x + size - top - 1, largest, 1, nullptr));
}

template <typename T>
Kernel Softmax(KernelContext& context) {
  const int64_t size = LayOutSoftmax(context);
  const bool is_log = context.call().op == "LogSoftmax";
  const Layout flat = Layout::RowMajor(context.input(0).dtype, {context.input(0).count()});
  const auto items = Items::Declare(context, flat.count() / size, {flat}, {flat});
  const Workers workers(context.threads(), flat.count() / size, kExpCost * size);
  return [=, loops = RowLoops<T>::Find()](const KernelArgs& args) {
    workers.Each(items->Needed(args), [&](int64_t row) {
      const T* x = args.in<T>(0) + row * size;
      T* y = args.out<T>(0) + row * size;
      const T largest = loops.max(x, size);
      const T sum = loops.exponentiate(x, size, largest, 1, is_log ? nullptr : y);
      if (is_log) {
        loops.affine(x, size, largest, 1, -LogOfSum(loops, x, size, largest, sum), y);
      } else {
        loops.affine(y, size, 0, 1 / sum, 0, y);
      }
    });
    items->FillSkipped(args);
  };
}

// The sizes and the label check that the forward and backward kernels of cross-entropy share.
struct LabelledRows {
  explicit LabelledRows(KernelContext& context)
      : classes(context.RequireRowMajor(0).shape[1]),
        count(context.RequireRowMajor(1).count()),
        ignored(context.call().attributes.Get<int64_t>("ignore_index")),
        workers(context.threads(), count, kExpCost * classes) {}

  // The rows whose label is not ignored.
  Region Counted(const KernelArgs& args) const {
    return Region::Where(count, [&](int64_t row) { return args.in<int64_t>(1)[row] != ignored; });
  }

  int64_t Label(const KernelArgs& args, int64_t row) const {
    const int64_t label = args.in<int64_t>(1)[row];
    if (label < 0 || label >= classes) {
      Fail<ErrorKind::kOutOfRange>("Target {} is out of bounds for {} classes", label, classes);
    }
    return label;
  }

  int64_t classes, count, ignored;
  Workers workers;
};

template <typename T>
Kernel CrossEntropy(KernelContext& context) {
  const LabelledRows rows(context);
  const auto rule = [=](const KernelArgs& args, std::span<const Region>) -> Demand {
    if (!args.in(1)) return {};
    return {.inputs = {rows.Counted(args).Scaled(rows.classes * sizeof(T))}};
  };
  context.SetDemandRule(rule, {1});
  return [rows, loops = RowLoops<T>::Find()](const KernelArgs& args) {
    std::fill_n(args.out<T>(0), rows.count, 0);
    std::fill_n(args.out<T>(1), 2 * rows.count, 0);
    rows.workers.Each(rows.Counted(args), [&](int64_t row) {
      T* statistics = args.out<T>(1) + 2 * row;
      const int64_t label = rows.Label(args, row);
      const T* x = args.in<T>(0) + row * rows.classes;
      const T largest = statistics[0] = loops.max(x, rows.classes);
      const T sum = loops.exponentiate(x, rows.classes, largest, 1, nullptr);
      statistics[1] = 1 / sum;
      args.out<T>(0)[row] = LogOfSum(loops, x, rows.classes, largest, sum) - (x[label] - largest);
    });
  };
}

template <typename T>
Kernel CrossEntropyGrad(KernelContext& context) {
  const LabelledRows rows(context);
  context.RequireRowMajor(2);
  context.AllowInPlace(0, 0);
  const int64_t dy_stride = context.input(3).strides[0];
  const Items items(rows.count, {}, {context.output(0)}, context.threads());
  return [=, loops = RowLoops<T>::Find()](const KernelArgs& args) {
    const Region counted = rows.Counted(args);
    rows.workers.Each(counted, [&](int64_t row) {
      T* dx = args.out<T>(0) + row * rows.classes;
      const int64_t label = rows.Label(args, row);
      const T* statistics = args.in<T>(2) + 2 * row;
      const T dy = args.in<T>(3)[row * dy_stride];
      loops.exponentiate(args.in<T>(0) + row * rows.classes, rows.classes, statistics[0],
                         dy * statistics[1], dx);
      dx[label] -= dy;
    });
    items.FillSkipped(args, Region(0, rows.count) - counted);
  };
}

}  // namespace

void AddSoftmaxKernels(KernelTable& table) {
  table["Softmax"] = table["LogSoftmax"] =
      ForFloats([]<typename T>(T, KernelContext& c) { return Softmax<T>(c); });
  table["ortt::CrossEntropy"] =
      ForFloats([]<typename T>(T, KernelContext& c) { return CrossEntropy<T>(c); });
  table["ortt::CrossEntropyGrad"] =
      ForFloats([]<typename T>(T, KernelContext& c) { return CrossEntropyGrad<T>(c); });
}

}  // namespace ortt::cpu
