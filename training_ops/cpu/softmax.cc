// Softmax, log-softmax and cross-entropy, a row at a time.
#include <algorithm>
#include <cmath>

#include "training_ops/common/layouts.h"
#include "training_ops/cpu/items.h"
#include "training_ops/cpu/kernels.h"
#include "training_ops/cpu/labelled_rows.h"

namespace ortt::cpu {
namespace {

constexpr int64_t kExpCost = 4;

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

template <typename T>
Kernel CrossEntropy(KernelContext& context) {
  const LabelledRows rows(context, 1, context.RequireRowMajor(0).shape[1]);
  rows.DeclareDemand(context, rows.classes * int64_t{sizeof(T)});
  const Workers workers(context.threads(), rows.count, kExpCost * rows.classes);
  return [=, loops = RowLoops<T>::Find()](const KernelArgs& args) {
    std::fill_n(args.out<T>(0), rows.count, 0);
    std::fill_n(args.out<T>(1), 2 * rows.count, 0);
    workers.Each(rows.Counted(args), [&](int64_t row) {
      const RowLoss<T> found(loops, args.in<T>(0) + row * rows.classes, rows.classes,
                             rows.Label(args, row));
      args.out<T>(0)[row] = found.loss;
      args.out<T>(1)[2 * row] = found.largest;
      args.out<T>(1)[2 * row + 1] = 1 / found.sum;
    });
  };
}

template <typename T>
Kernel CrossEntropyGrad(KernelContext& context) {
  const LabelledRows rows(context, 1, context.RequireRowMajor(0).shape[1]);
  const Workers workers(context.threads(), rows.count, kExpCost * rows.classes);
  context.RequireRowMajor(2);
  context.AllowInPlace(0, 0);
  const int64_t dy_stride = context.input(3).strides[0];
  const Items items(rows.count, {}, {context.output(0)}, context.threads());
  return [=, loops = RowLoops<T>::Find()](const KernelArgs& args) {
    const Region counted = rows.Counted(args);
    workers.Each(counted, [&](int64_t row) {
      T* dx = args.out<T>(0) + row * rows.classes;
      const int64_t label = rows.Label(args, row);
      const T* statistics = args.in<T>(2) + 2 * row;
      const T dy = args.in<T>(3)[row * dy_stride];
      loops.weigh(args.in<T>(0) + row * rows.classes, rows.classes, statistics[0],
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
