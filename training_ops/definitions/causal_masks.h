// Recognises a mask that only hides later keys. Libraries spell such a mask out while they are
// traced.
#pragma once

#include "core/graph/builder.h"

namespace ortt::attention {

// Whether an additive mask of a specialised graph is sure to be 0 where key j is not after query i,
// and minus infinity elsewhere, for `length` queries and keys.
bool IsCausalMask(Value mask, int64_t length);

}  // namespace ortt::attention
