// Rewrites a graph for concrete inputs, into nodes that a provider takes.
#pragma once

#include <span>

#include "core/runtime/planner.h"
#include "core/runtime/repeats.h"

namespace ortt {

// Gives every value a shape, folds shape arithmetic and small constants, lowers what the provider
// does not take, and merges equal nodes. It reads the contents of the inputs that are size values.
// What depends on an absent input is dropped, and such an output becomes kNoValue.
// Each of `repeats` becomes a kBlock node. Those with inputs of equal shapes have the same body.
Graph Specialize(const Graph& graph, std::span<const Tensor> inputs, const Target& target,
                 std::span<const Repeat> repeats = {});

// Whether a plan for a device makes an input a constant although it decides no shape. Arithmetic on
// a saved shape would cost a device a copy and several launches.
bool IsSavedShape(const ValueInfo& info, const Tensor& tensor);

}  // namespace ortt
