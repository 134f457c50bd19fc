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

}  // namespace

void AddMovementKernels(KernelTable& table) {
  table["Concat"].prepare = [](KernelContext& c) { return CopyIntoViews(c, LayOutConcat(c)); };
  table["ortt::SliceScatter"].prepare = [](KernelContext& c) {
    return CopyIntoViews(c, LayOutSliceScatter(c));
  };
  table["Concat"].takes_halves = table["ortt::SliceScatter"].takes_halves = true;
}

}  // namespace ortt::cpu
