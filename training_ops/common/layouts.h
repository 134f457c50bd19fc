// The choices of layout that are the same on every device.
#pragma once

#include "core/runtime/provider.h"

namespace ortt {

// Chooses the order of a fused element-wise node's loops, and lays its outputs out in that order.
struct FusedLayout {
  explicit FusedLayout(KernelContext& context);

  Dims shape, order;
  std::vector<Dims> strides;  // Over `shape`: the inputs', and then the outputs'.
};

// These lay the output out, and give the view of it that each leading input is copied into.
std::vector<View> LayOutConcat(KernelContext& context);
std::vector<View> LayOutSliceScatter(KernelContext& context);

// Has a product written transposed if its readers would otherwise copy it, as a weight's gradient.
void ChooseProductOrder(KernelContext& context);

// Row-major, but for the last two axes.
Dims TransposedOrder(int64_t rank);

// For depthwise weights: [kernel positions, channels].
Dims ChannelsInnermost(int64_t rank);

}  // namespace ortt
