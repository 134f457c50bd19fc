// Checks a node of a file against its operator's schema.
#pragma once

#include "core/graph/onnx_tensors.h"

namespace ortt {

inline constexpr int kNewestOpset = 29;

// Checks the attributes and the numbers of inputs and outputs. An operator with no schema passes.
void CheckAgainstSchema(const onnx::NodeProto& node, int opset);

}  // namespace ortt
