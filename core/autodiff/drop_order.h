// Ranks the saved tensors by how cheaply backward could compute them again.
#pragma once

#include "core/graph/registry.h"

namespace ortt {

// `shapes` has an entry for each value of `forward`. Returns the values in `saved` that can be
// recomputed, with the least work per byte first.
//
// A tensor's work includes that of adjacent dropped tensors, since they are recomputed together. So
// a prefix of the order leaves evenly spaced tensors saved, like activation checkpoints.
ValueIds OrderByCostOfDropping(const Graph& forward, const std::vector<Dims>& shapes,
                               const ValueIds& saved, const Registry& registry);

}  // namespace ortt
