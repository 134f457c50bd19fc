// The choices of layout that are the same on every device.
#pragma once

#include "core/runtime/provider.h"

namespace ortt {

// Chooses the order of a fused element-wise node's loops, and lays its outputs out in that order.
struct FusedLayout {
  explicit FusedLayout(KernelContext& context);

  Dims shape, order;
  std::vector<Dims> strides;  // Broadcast to `shape`. The inputs come first, then the outputs.
};

// These choose the output's layout. For each data input, they return the view of the output that it
// is copied into.
std::vector<View> LayOutConcat(KernelContext& context);
std::vector<View> LayOutSliceScatter(KernelContext& context);

// Makes a softmax's axis innermost in its input and its output, which may share memory. Returns the
// size of that axis.
int64_t LayOutSoftmax(KernelContext& context);

// Lays a product's result out transposed if its readers would otherwise have to copy it. That is
// the usual case for a weight's gradient.
void ChooseProductOrder(KernelContext& context);

// The strides that broadcast the axes before an operand's last two to the shape `batch`.
Dims BatchStrides(const Layout& operand, DimsView batch);

// The row-major order with the last two axes swapped.
Dims TransposedOrder(int64_t rank);

// The order in which depthwise weights are stored as [kernel positions, channels].
Dims ChannelsInnermost(int64_t rank);

}  // namespace ortt
