// Ranks the saved tensors by how cheaply backward could compute them again.
#pragma once

#include "core/graph/registry.h"

namespace ortt {

// `shapes` has one for each value of `forward`. Returns those of `saved` that can be recomputed,
// with the least work for each byte first.
//
// A tensor's work includes that of the dropped tensors next to it, since they all come back
// together. So the order leaves some saved at even distances, as checkpoints.
ValueIds OrderByCostOfDropping(const Graph& forward, const std::vector<Dims>& shapes,
                               const ValueIds& saved, const Registry& registry);

}  // namespace ortt
