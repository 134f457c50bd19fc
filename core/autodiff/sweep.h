// The reverse sweep, which appends backward nodes by asking each operator's gradient rule.
#pragma once

#include <map>

#include "core/autodiff/activity.h"

namespace ortt {

using Gradients = std::map<ValueId, Value>;

// Sweeps backwards over the nodes at `indices`, which ascend, from the gradients in `seeds`.
// Returns the gradients that arrive at values which those nodes do not write.
Gradients Sweep(Builder& builder, const Activity& activity, DimsView indices,
                const Gradients& seeds);

// The entry of `gradients` for `value`, or zeros if it has none.
Value GradientOrZeros(const Gradients& gradients, Value value);

// Adds a value that stands for the gradient of `value`, and is named after it.
Value DeclareGradient(Builder& builder, ValueId value);

// One graph for both directions. Its inputs gain a gradient for each of `outputs`, and its outputs
// gain the gradient of each of `wrt`.
Graph AppendBackward(Graph graph, const Registry& registry, const ValueIds& wrt,
                     const ValueIds& outputs);

}  // namespace ortt
