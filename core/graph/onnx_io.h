// Conversion between the IR and serialized ONNX models.
#pragma once

#include <string>
#include <string_view>

#include "core/graph/graph.h"

namespace ortt {

// The version of ONNX's own domain that saved models import.
inline constexpr int kOnnxOpset = 23;

struct Model {
  Graph graph;  // Only inputs and constants have types until the graph is normalised.
  int opset = kOnnxOpset;
};

// Checks each node against its schema, where it has one. Initializers become constants.
Model LoadOnnx(std::string_view bytes);

std::string SaveOnnx(const Graph& graph);

}  // namespace ortt
