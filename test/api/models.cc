#include "test/api/models.h"

#include <onnx/defs/parser.h>

namespace ortt::v1 {

std::string Serialized(const std::string& graph) {
  const std::string text =
      R"(<ir_version: 8, opset_import: ["": 18, "my": 1, "ortt": 1]> )" + graph;
  onnx::ModelProto model;
  const auto status = onnx::OnnxParser::Parse(model, text.c_str());
  if (!status.IsOK()) throw std::logic_error(status.ErrorMessage());
  return model.SerializeAsString();
}

}  // namespace ortt::v1
