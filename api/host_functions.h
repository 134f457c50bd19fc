// Runs host nodes without Python, through functions that the user has registered by name.
#pragma once

#include <memory>

#include "core/graph/graph.h"
#include "ortt/operators.h"
#include "training_ops/host/host_callbacks.h"

namespace ortt {

using HostFunctions = std::map<std::string, v1::HostFunction>;

bool IsHostCall(const Node& node);

// The name of the Function or the torch operator behind a host call.
std::string CalleeOf(const Node& node);

// The callbacks for the graph's host nodes, which several runs may share. Throws, naming each
// callee that `functions` lacks.
std::unique_ptr<HostCallbacks> MakeHostCallbacks(const Graph& graph,
                                                 const HostFunctions& functions);

}  // namespace ortt
