// Kernels that read or write elements by index. Each checks every index before it uses it.
#include <algorithm>
#include <map>

#include "training_ops/common/around_axis.h"
#include "training_ops/gpu/kernels.h"
#include "training_ops/gpu/primitives.h"
#include "training_ops/gpu/scatter.h"
#include "training_ops/gpu/walk.h"

namespace ortt::gpu {
namespace {

int64_t AxisOf(const Call& call) {
  return NormalizeAxis(call.attributes.Int("axis", 0), call[0].rank());
}

bool AreKnownToFit(Value indices, int64_t size) {
  return indices.constant() &&
         std::ranges::all_of(indices.constant()->ToIntegers(),
                             [&](int64_t index) { return index >= -size && index < size; });
}

// Returns code that reads the index at `position` into the variable `index`. A negative index
// counts from the end, and one that is out of range becomes 0.
std::string ReadIndex(KernelContext& context, Launch& launch, const std::string& position) {
  const int64_t size = context.input(0).shape[AxisOf(context.call())];
  launch.Pointer("indices", Operand::RowMajor(context, 1)).Size("axis_size", size);
  const Call& call = context.call();
  const bool checks = !call.attributes.Flag("is_checked") && !AreKnownToFit(call[1], size);
  if (checks) {
    launch.MayFail(context, [size](int64_t index) {
      return Error(ErrorKind::kOutOfRange,
                   Format("index {} is out of range for an axis of size {}", index, size));
    });
  }
  return Format(R"(
    const i64 given = indices[{}];
    const bool fits = given >= -axis_size && given < axis_size;
    {}
    const I index = !fits ? 0 : given < 0 ? given + axis_size : given;
  )",
                position, checks ? "if (!fits) FAIL(given);" : "");
}

// Returns code that defines `target`, the offset in `data` that element `i` of the indices selects.
std::string FindElement(KernelContext& context, Launch& launch, const Layout& data) {
  const int64_t axis = AxisOf(context.call());
  Dims strides = data.strides;
  launch.Size("axis_stride", std::exchange(strides[axis], 0));
  const Walk walk(launch, "i", context.input(1).shape, Iota(data.rank()), {strides});
  return walk.code + ReadIndex(context, launch, "i") +
         Format("const I target = {} + index * axis_stride;\n", walk.offsets[0]);
}

Kernel Gather(KernelContext& context, KernelCache& cache) {
  const AroundAxis x(context.input(0).shape, AxisOf(context.call()));
  Launch launch(cache, "Gather");
  const int64_t width = VectorWidth(context.input(0).dtype, x.inner);
  launch.Vectors("x", Operand::RowMajor(context, 0).AsBits(), width)
      .Vectors("y", Operand::Output(context, 0).AsBits(), width);
  launch.Divisor("inner", x.inner).Divisor("picks", context.input(1).count());
  return launch.ForEach(context.output(0).count() / width,
                        Format(R"(
    const I k = i * {0}, row = DIVIDE(k, inner), line = DIVIDE(row, picks);
    {1}
    const x_vector in = VECTOR(x, (line * axis_size + index - row) * inner + k);
    y_vector out;
    FOR_VECTOR({0}) out.at[e] = in.at[e];
    VECTOR(y, k) = out;)",
                               width, ReadIndex(context, launch, "row - line * picks")));
}

Kernel GatherElements(KernelContext& context, KernelCache& cache) {
  Launch launch(cache, "GatherElements");
  launch.Pointer("x", Operand::Input(context, 0).AsBits())
      .Pointer("y", Operand::Output(context, 0).AsBits());
  const std::string target = FindElement(context, launch, context.input(0));
  return launch.ForEach(context.output(0).count(), target + "y[i] = x[target];");
}

// Scatters into a copy of the first input. If `op` is empty, updates replace the old values.
Kernel IntoCopy(KernelContext& context, Launch& launch, Scatter scatter, const std::string& op) {
  context.AllowInPlace(0, 0);
  scatter.updates = Operand::RowMajor(context, 2);
  scatter.y = Operand::Output(context, 0);
  scatter.combine = op.empty() ? "(b)" : Combination(op, scatter.y.layout.dtype);
  return InSequence({Copy(launch.cache(), Operand::Input(context, 0), scatter.y),
                     PrepareScatter(context, launch, scatter)});
}

Kernel IndexPut(KernelContext& context, KernelCache& cache) {
  const AroundAxis y(context.output(0).shape, AxisOf(context.call()));
  Launch launch(cache, "SortIndices");
  const std::string target = ReadIndex(context, launch, "i") + "const I target = index;";
  return IntoCopy(context, launch, {y.outer, context.input(1).count(), y.inner, y.size, target},
                  context.call().attributes.Flag("accumulate") ? "Add" : "");
}

Kernel ScatterElements(KernelContext& context, KernelCache& cache) {
  static const std::map<std::string, std::string> ops = {
      {"none", ""}, {"add", "Add"}, {"mul", "Mul"}, {"max", "Max"}, {"min", "Min"}};
  Launch launch(cache, "SortElements");
  launch.Size("extent", context.output(0).count());  // Makes `I` wide enough for any target.
  const std::string target = FindElement(context, launch, context.output(0));
  return IntoCopy(context, launch,
                  {1, context.input(1).count(), 1, context.output(0).count(), target},
                  ops.at(context.call().attributes.Text("reduction", "none")));
}

// Any index into an empty tensor is out of range. Such a call is left to the CPU, which reports it.
bool HasElements(const Call& call, const Capabilities&) { return Product(call[0].shape()) > 0; }

bool FitsKeys(const Call& call, const Capabilities& capabilities) {
  const int64_t targets =
      call.op == "ScatterElements" ? Product(call[0].shape()) : call[0].shape()[AxisOf(call)];
  return HasElements(call, capabilities) &&
         std::max(targets, Product(call[1].shape())) <= INT32_MAX;
}

}  // namespace

void AddIndexingKernels(KernelTable& table) {
  table["Gather"] = {Gather, HasElements, /*takes_halves=*/true};
  table["GatherElements"] = {GatherElements, HasElements};
  table["ortt::IndexPut"] = {IndexPut, FitsKeys};
  table["ScatterElements"] = {ScatterElements, FitsKeys};
}

}  // namespace ortt::gpu
