// Gives products their operands in a half type, for hardware that multiplies those faster.
#pragma once

#include <functional>

#include "core/graph/registry.h"

namespace ortt {

// Where both operands of a MatMul in a specialised graph were widened from one half type that
// `is_fast`, it reads the originals. Sums and the result stay float32, so the values are the same.
void NarrowProducts(Graph& graph, const Registry& registry,
                    const std::function<bool(DType)>& is_fast);

}  // namespace ortt
