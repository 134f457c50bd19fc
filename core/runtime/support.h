// Finds everything that stops a graph from running or training, so that one error can list it all.
#pragma once

#include "core/runtime/provider.h"

namespace ortt {

// An operator that lacks a kernel, or a gradient rule that is needed, and the nodes concerned.
struct Gap {
  std::string op;
  bool lacks_kernel = false;
  bool lacks_gradient = false;
  std::vector<std::string> nodes;

  // "no kernel", "no gradient" or "no kernel and no gradient"
  std::string_view what() const;
};

std::vector<Gap> FindGaps(const Graph& graph, const Registry& registry, const Providers& providers,
                          const ValueIds& wrt, const ValueIds& outputs);

// Throws an error of the kind kUnsupported if any operator has no kernel, or has no gradient rule
// and lies between `wrt` and `outputs`.
void CheckSupport(const Graph& graph, const Registry& registry, const Providers& providers,
                  const ValueIds& wrt, const ValueIds& outputs);

}  // namespace ortt
