// Differentiates a decomposition while planning, when the shapes that it needs are known.
#pragma once

#include "core/graph/registry.h"

namespace ortt {

// The gradients of the call's inputs at the indices `wrt`, given that of one of its outputs. It
// sweeps over what `decomposition` emits; the forward values that no rule reads are left unused.
Values VectorJacobianProduct(const Call& call, const Decomposition& decomposition, int64_t output,
                             Value gradient, DimsView wrt);

}  // namespace ortt
