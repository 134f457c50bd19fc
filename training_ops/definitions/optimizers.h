// The operators that only a training step uses.
#pragma once

#include "core/graph/registry.h"

namespace ortt {

void DefineOptimizers(Registry& registry);

}  // namespace ortt
