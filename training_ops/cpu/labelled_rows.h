// What the kernels of cross-entropy share.
#pragma once

#include <algorithm>
#include <cmath>

#include "training_ops/cpu/kernels.h"
#include "training_ops/simd/rows.h"

namespace ortt::cpu {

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
struct RowLoss {
  RowLoss(const RowLoops<T>& loops, const T* logits, int64_t classes, int64_t label)
      : largest(loops.max(logits, classes)),
        sum(loops.weigh(logits, classes, largest, 1, nullptr)),
        loss(LogOfSum(loops, logits, classes, largest, sum) - (logits[label] - largest)) {}

  T largest, sum, loss;
};

struct LabelledRows {
  LabelledRows(KernelContext& context, int labels_input, int64_t class_count)
      : input(labels_input),
        classes(class_count),
        count(context.RequireRowMajor(input).count()),
        ignored(context.call().attributes.Get<int64_t>("ignore_index")) {}

  // The rows whose label is not ignored.
  Region Counted(const KernelArgs& args) const {
    return Region::Where(count,
                         [&](int64_t row) { return args.in<int64_t>(input)[row] != ignored; });
  }

  // Says that the kernel reads only those rows of its first input.
  void DeclareDemand(KernelContext& context, int64_t row_bytes) const {
    const auto rule = [rows = *this, row_bytes](const KernelArgs& args, std::span<const Region>) {
      return args.in(rows.input) ? Demand{.inputs = {rows.Counted(args).Scaled(row_bytes)}}
                                 : Demand();
    };
    context.SetDemandRule(rule, {input});
  }

  int64_t Label(const KernelArgs& args, int64_t row) const {
    const int64_t label = args.in<int64_t>(input)[row];
    if (label < 0 || label >= classes) {
      Fail<ErrorKind::kOutOfRange>("Target {} is out of bounds for {} classes", label, classes);
    }
    return label;
  }

  int input;
  int64_t classes, count, ignored;
};

}  // namespace ortt::cpu
