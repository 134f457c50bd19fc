// Softmax, log-softmax and cross-entropy, a row at a time.
#include <algorithm>
#include <cmath>

#include "training_ops/common/layouts.h"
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
  const Workers workers(context.threads(), context.input(0).count() / size, kExpCost * size);
  return [=, loops = RowLoops<T>::Find()](const KernelArgs& args) {
    workers.Each([&](int64_t row) {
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
  };
}

// The sizes and the label check that the forward and backward kernels of cross-entropy share.
struct LabelledRows {
  explicit LabelledRows(KernelContext& context)
      : classes(context.RequireRowMajor(0).shape[1]),
        ignored(context.call().attributes.Get<int64_t>("ignore_index")),
        workers(context.threads(), context.RequireRowMajor(1).count(), kExpCost * classes) {}

  std::optional<int64_t> Label(const KernelArgs& args, int64_t row) const {
    const int64_t label = args.in<int64_t>(1)[row];
    if (label == ignored) return std::nullopt;
    if (label < 0 || label >= classes) {
      Fail<ErrorKind::kOutOfRange>("Target {} is out of bounds for {} classes", label, classes);
    }
    return label;
  }

  int64_t classes;
  int64_t ignored;
  Workers workers;
};

template <typename T>
Kernel CrossEntropy(KernelContext& context) {
  return [rows = LabelledRows(context), loops = RowLoops<T>::Find()](const KernelArgs& args) {
    rows.workers.Each([&](int64_t row) {
      T* statistics = args.out<T>(1) + 2 * row;
      const std::optional<int64_t> label = rows.Label(args, row);
      if (!label) {
        args.out<T>(0)[row] = statistics[0] = statistics[1] = 0;
        return;
      }
      const T* x = args.in<T>(0) + row * rows.classes;
      const T largest = statistics[0] = loops.max(x, rows.classes);
      const T sum = loops.exponentiate(x, rows.classes, largest, 1, nullptr);
      statistics[1] = 1 / sum;
      args.out<T>(0)[row] = LogOfSum(loops, x, rows.classes, largest, sum) - (x[*label] - largest);
    });
  };
}

template <typename T>
Kernel CrossEntropyGrad(KernelContext& context) {
  const LabelledRows rows(context);
  context.RequireRowMajor(2);
  context.AllowInPlace(0, 0);
  const int64_t dy_stride = context.input(3).strides[0];
  return [=, loops = RowLoops<T>::Find()](const KernelArgs& args) {
    rows.workers.Each([&](int64_t row) {
      T* dx = args.out<T>(0) + row * rows.classes;
      const std::optional<int64_t> label = rows.Label(args, row);
      if (!label) {
        std::fill_n(dx, rows.classes, 0);
        return;
      }
      const T* statistics = args.in<T>(2) + 2 * row;
      const T dy = args.in<T>(3)[row * dy_stride];
      loops.exponentiate(args.in<T>(0) + row * rows.classes, rows.classes, statistics[0],
                         dy * statistics[1], dx);
      dx[*label] -= dy;
    });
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
