// Checks a node of a file against its operator's schema.
#pragma once

#include "core/graph/onnx_tensors.h"

namespace ortt {

inline constexpr int kNewestOpset = 29;

// Its numbers of inputs and outputs, and its attributes. An operator with no schema passes.
void CheckAgainstSchema(const onnx::NodeProto& node, int opset);

}  // namespace ortt
