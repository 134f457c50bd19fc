// The one list of passes that rewrite a graph for speed, at the two points where they run.
#pragma once

#include "core/graph/registry.h"

namespace ortt {

// Before differentiation: replaces layers that are spelled out by their single operators. `graph`
// is normalised and supported, and `wrt` are the values that get gradients. Values keep their ids.
void Recognize(Graph& graph, const Registry& registry, const ValueIds& wrt);

// What a device's kernels can do.
struct DeviceTraits {
  bool adds_bias_in_products = false;
  bool has_merged_steps = false;
  std::function<bool(DType)> multiplies_halves;
  // A large product can add a whole matrix to its result, and any can widen a half operand itself.
  bool has_packed_products = false;
  // Whether one kernel can run this body of a fused node. By default, it can.
  std::function<bool(const Graph&)> can_fuse;
  // A GPU's kernels read and write half types themselves, and each launch has a cost.
  bool is_gpu = false;
};

// When planning: rewrites a specialised graph for a device.
void OptimizeFor(const DeviceTraits& device, Graph& graph, const Registry& registry);

}  // namespace ortt
