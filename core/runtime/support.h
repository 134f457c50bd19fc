// Finds everything that stops a graph from running or training, so that one error can list it all.
#pragma once

#include "core/runtime/provider.h"

namespace ortt {

// Throws an error of the kind kUnsupported if any operator has no kernel, or has no gradient rule
// and lies between `wrt` and `outputs`.
void CheckSupport(const Graph& graph, const Registry& registry, const Providers& providers,
                  const ValueIds& wrt, const ValueIds& outputs);

}  // namespace ortt
