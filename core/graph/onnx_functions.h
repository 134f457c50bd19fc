// Inlines the functions that a model defines.
#pragma once

#include "core/graph/onnx_tensors.h"

namespace ortt {

// "Add" in ONNX's own domain, and "domain::Name" in any other.
std::string QualifiedName(const onnx::NodeProto& node);

// Each call leaves an ortt::FunctionResult node, for a gradient rule to attach to. Throws, before
// any work, if the result would be past the limits on size or nesting.
void InlineFunctions(onnx::ModelProto& model);

}  // namespace ortt
