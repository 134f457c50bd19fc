// Reductions and cumulative sums. Floating-point sums are not here, because they run inside fused
// element-wise nodes.
#include "training_ops/common/around_axis.h"
#include "training_ops/gpu/kernels.h"
#include "training_ops/gpu/primitives.h"
#include "training_ops/gpu/reduction.h"
#include "training_ops/gpu/walk.h"

namespace ortt::gpu {
namespace {

// The reduced axes are those along which the output would be broadcast to the input's shape.
KernelDef ReductionBy(const char* op) {
  return {[op](KernelContext& context, KernelCache& cache) {
    const Layout x = context.input(0);
    const Dims result_strides = context.output(0).BroadcastStrides(x.shape);
    const auto is_reduced = [&](int64_t axis) { return result_strides[axis] == 0; };
    Dims kept = Iota(x.rank());
    Dims reduced = x.Order();
    std::erase_if(reduced, [&](int64_t axis) { return x.shape[axis] == 1; });
    const bool are_adjacent = reduced.empty() || is_reduced(reduced.back());
    std::erase_if(reduced, std::not_fn(is_reduced));
    std::erase_if(kept, is_reduced);

    Launch launch(cache, "Reduce");
    const Walk results(launch, "k", x.shape, kept, {x.strides});
    const Walk terms(launch, "r", x.shape, reduced, {x.strides});
    launch.Pointer("x", Operand::Input(context, 0));
    return Reduce(
        context, launch,
        {results.count, terms.count, are_adjacent, results.code, terms.code, op,
         Format("x[{} + {}]", results.offsets[0], terms.offsets[0]), Operand::Output(context, 0)});
  }};
}

// A scan in several launches. After each, an element holds the sum of a window 16 times as long as
// before.
Kernel CumSum(KernelContext& context, KernelCache& cache) {
  constexpr int64_t kRadix = 16;
  const Attributes& attributes = context.call().attributes;
  Operand from = Operand::RowMajor(context, 0);
  const DType dtype = from.layout.dtype;
  const AroundAxis x(from.layout.shape, context.call()[1].integers()[0]);
  Dims reaches = {1};
  while (reaches.back() * kRadix < x.size) reaches.push_back(reaches.back() * kRadix);
  Operand to = Operand::Output(context, 0);
  Operand spare = reaches.size() > 1 ? Operand::Scratch(context, dtype, from.layout.count()) : to;
  if (reaches.size() % 2 == 0) std::swap(to, spare);

  std::vector<Kernel> kernels;
  for (const int64_t reach : reaches) {
    Launch launch(cache, "CumSum");
    launch.Type("T", dtype)
        .Define("ADD(a, b)", Combination("Add", dtype))
        .Pointer("x", from)
        .Pointer("y", to);
    launch.Size("size", x.size).Size("inner", x.inner).Size("reach", reach).Size("radix", kRadix);
    launch.Size("direction", attributes.Flag("reverse") ? -1 : 1)
        .Size("skipped", reach == 1 && attributes.Flag("exclusive") ? 1 : 0);
    kernels.push_back(launch.ForEach(from.layout.count(), R"(
      const I position = i / inner % size;
      const I before = (direction > 0 ? position : size - 1 - position) - skipped;
      T total = 0;
      for (I n = before < 0 ? -1 : SMALLER(before / reach, radix - 1); n >= 0; --n) {
        total = ADD(total, x[i - direction * (n * reach + skipped) * inner]);
      }
      y[i] = total;)"));
    from = to;
    std::swap(to, spare);
  }
  return InSequence(std::move(kernels));
}

}  // namespace

void AddReductionKernels(KernelTable& table) {
  table["ortt::SumToShape"] = ReductionBy("Add");
  table["ReduceProd"] = ReductionBy("Mul");
  table["ReduceMax"] = ReductionBy("Max");
  table["ReduceMin"] = ReductionBy("Min");
  table["CumSum"] = {CumSum};
}

}  // namespace ortt::gpu
