// Concat and SliceScatter: copies into slices of the output.
#include "training_ops/common/layouts.h"
#include "training_ops/cpu/copy.h"
#include "training_ops/cpu/kernels.h"

namespace ortt::cpu {
namespace {

// Copies input i into the i-th view of the output, in order.
Kernel CopyIntoViews(const KernelContext& context, const std::vector<View>& views) {
  std::vector<std::pair<StridedCopy, int64_t>> copies;
  for (const auto& [layout, offset] : views) {
    copies.emplace_back(
        StridedCopy(context.input(static_cast<int>(copies.size())), layout, context.threads()),
        offset * SizeOf(layout.dtype));
  }
  return [copies](const KernelArgs& args) {
    int input = 0;
    for (const auto& [copy, offset] : copies)
      copy(args.in(input++), args.out<std::byte>(0) + offset);
  };
}

// The kernel copies everything, but needs of each part only the slices that are needed of the
// whole.
Kernel Concatenate(KernelContext& context) {
  const std::vector<View> views = LayOutConcat(context);
  const Layout whole = context.output(0);
  const int64_t axis = NormalizeAxis(context.call().attributes.Get<int64_t>("axis"), whole.rank());
  const int64_t slice = whole.shape[axis] * whole.strides[axis], slices = whole.count() / slice;
  std::vector<Layout> parts;
  for (int index = 0; index < std::ssize(views); ++index)
    parts.push_back(context.input(index).Permuted(whole.Order()));
  const auto rule = [=](const KernelArgs&, std::span<const Region> outputs) {
    const Region needed = outputs[0].BlocksTouched(slices, slice * SizeOf(whole.dtype));
    Demand demand;
    for (const Layout& part : parts)
      demand.inputs.emplace_back(Footprint(part, needed.Scaled(part.count() / slices)));
    return demand;
  };
  context.SetDemandRule(rule, {});
  return CopyIntoViews(context, views);
}

}  // namespace

void AddMovementKernels(KernelTable& table) {
  table["Concat"].prepare = Concatenate;
  table["ortt::SliceScatter"].prepare = [](KernelContext& c) {
    return CopyIntoViews(c, LayOutSliceScatter(c));
  };
  table["Concat"].takes_halves = table["ortt::SliceScatter"].takes_halves = true;
}

}  // namespace ortt::cpu
