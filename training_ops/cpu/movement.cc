// Concat and SliceScatter: copies into slices of the output.
#include "training_ops/cpu/copy.h"
#include "training_ops/cpu/kernels.h"
#include "training_ops/definitions/slicing.h"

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

// The order of `like`, unless that is a broadcast, which has none.
Layout FollowOrder(KernelContext& context, const Layout& like) {
  const bool repeats = std::find(like.strides.begin(), like.strides.end(), 0) != like.strides.end();
  return repeats ? context.output(0) : context.ChooseOrder(0, like.Order());
}

Kernel Concat(KernelContext& context) {
  View view{FollowOrder(context, context.input(0))};
  const int64_t axis =
      NormalizeAxis(context.call().attributes.Get<int64_t>("axis"), view.layout.rank());
  std::vector<View> views;
  for (const Value& part : context.call().inputs) {
    view.layout.shape = part.shape();
    views.push_back(view);
    view.offset += view.layout.shape[axis] * view.layout.strides[axis];
  }
  return CopyIntoViews(context, views);
}

Kernel SliceScatter(KernelContext& context) {
  const Layout base = context.input(0);
  const Layout output = FollowOrder(context, base.IsDense(base.Order()) ? base : context.input(1));
  context.AllowInPlace(0, 0);
  return CopyIntoViews(context, {{output}, SliceOf(output, context.call(), 2)});
}

}  // namespace

void AddMovementKernels(KernelTable& table) {
  table["Concat"] = {.prepare = Concat, .takes_halves = true};
  table["ortt::SliceScatter"] = {.prepare = SliceScatter, .takes_halves = true};
}

}  // namespace ortt::cpu
