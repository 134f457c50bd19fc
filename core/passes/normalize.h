// Brings a loaded model into the form that the other passes expect.
#pragma once

#include "core/graph/onnx_io.h"
#include "core/graph/registry.h"

namespace ortt {

// Types every value, gives every node all its outputs, lifts older operator versions, applies the
// operators' expansions, and prunes. Each output of the result is a value of its own, written by a
// node.
//
// An operator that is unknown, or of a version that cannot be lifted, stays in the graph as
// an unknown one, so that CheckSupport can list them all.
Graph Normalize(const Model& model, const Registry& registry);

}  // namespace ortt
