// The operator families. Each file defines its operators' shape rules, decompositions and
// gradients.
#pragma once

#include "core/graph/registry.h"

namespace ortt {

void DefineActivations(Registry& registry);
void DefineAttention(Registry& registry);
void DefineConvolution(Registry& registry);
void DefineElementwise(Registry& registry);
void DefineGenerators(Registry& registry);
void DefineHostCalls(Registry& registry);
void DefineIndexing(Registry& registry);
void DefineMovement(Registry& registry);
void DefineProducts(Registry& registry);
void DefineRecurrent(Registry& registry);
void DefineReductions(Registry& registry);

}  // namespace ortt
