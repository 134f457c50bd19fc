// Keeps the tensors between a GPU's kernels in their half types.
#pragma once

#include "training_ops/passes/passes.h"

namespace ortt {

// Specialisation surrounds each operator on half tensors with casts to float32 and back. This moves
// the casts past views and copies, and then into the kernels that convert as they read and write.
// It changes no value.
void StoreHalves(Graph& graph, const Registry& registry, const DeviceTraits& device);

}  // namespace ortt
