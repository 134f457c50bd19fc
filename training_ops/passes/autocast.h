// Mixed precision for a float32 graph, as torch.autocast gives it.
#pragma once

#include "core/graph/registry.h"

namespace ortt {

// Rounds the operands and the results of products, convolutions and attention to bfloat16. Each
// rounding is a cast there and back, which planning turns into kernels that read the halves. It
// runs between recognition and differentiation. Values keep their ids and their types.
void Autocast(Graph& graph, const Registry& registry);

}  // namespace ortt
