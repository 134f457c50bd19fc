// Switches nodes to evaluation mode: dropout is off, and batch norm uses its running statistics.
#pragma once

#include "core/graph/graph.h"

namespace onnx {
class ModelProto;
}

namespace ortt {

// For a node of a loaded model, before normalisation. Its bodies are left as they are.
void SwitchToEvaluation(Node& node);

// For every node of a file, including those in bodies and functions.
void SwitchToEvaluation(onnx::ModelProto& model);

}  // namespace ortt
