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

  // A GPU's kernels read and write half types themselves. Only a GPU has the traits after this one.
  bool is_gpu = false;
  std::function<bool(const Call&)> takes;
  // Whether a node can be part of a fused one, and whether one kernel can run a fused node's body.
  std::function<bool(const Graph&, const Node&)> can_chain;
  std::function<bool(const Graph&)> can_launch;
};

// When planning: rewrites a specialised graph for a device.
void OptimizeFor(const DeviceTraits& device, Graph& graph, const Registry& registry);

}  // namespace ortt
