// Differentiates a decomposition while planning, when the shapes that it needs are known.
#pragma once

#include "core/graph/registry.h"

namespace ortt {

// The gradients of the call's inputs at the indices `wrt`, given the gradient of one output. It
// differentiates the nodes that `decomposition` emits; those that no rule reads become dead code.
Values VectorJacobianProduct(const Call& call, const Decomposition& decomposition, int64_t output,
                             Value gradient, DimsView wrt);

}  // namespace ortt
