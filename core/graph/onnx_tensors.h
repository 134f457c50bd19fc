// Tensors in ONNX's messages and beside them. Only the onnx_*.cc files may include this.
#pragma once

#include <onnx/onnx_pb.h>

#include "core/graph/onnx_io.h"

namespace ortt {

inline bool IsOnnxDomain(const std::string& domain) {
  return domain.empty() || domain == "ai.onnx";
}

Tensor LoadTensor(const onnx::TensorProto& proto, const std::optional<Path>& folder = std::nullopt);
void SaveTensor(const Tensor& tensor, onnx::TensorProto& proto);

// Leaves only the name, the type and the shape.
void ClearContents(onnx::TensorProto& proto);

// Fills the model's initializers, which are empty, from `tensors`.
std::string Serialize(onnx::ModelProto& model, const NamedTensors& tensors);
void WriteModel(onnx::ModelProto& model, const NamedTensors& tensors, const Path& path);

}  // namespace ortt
