#include "models/evaluation_mode.h"

#include <algorithm>

#include "core/graph/onnx_functions.h"

namespace ortt {
namespace {

// In evaluation mode, an operator keeps this many inputs and outputs, and has no kModeAttribute.
struct EvaluationForm {
  int inputs;
  int outputs;
};

constexpr std::string_view kModeAttribute = "training_mode";

// Nothing for an operator that does the same in both modes.
std::optional<EvaluationForm> EvaluationFormOf(const std::string& op) {
  if (op == "Dropout") return EvaluationForm{.inputs = 2, .outputs = 2};
  if (op == "BatchNormalization") return EvaluationForm{.inputs = 5, .outputs = 1};
  return std::nullopt;
}

template <typename List>
void Truncate(List& list, int size) {
  if (std::ssize(list) > size) list.erase(list.begin() + size, list.end());
}

void SwitchAll(google::protobuf::RepeatedPtrField<onnx::NodeProto>& nodes) {
  for (onnx::NodeProto& node : nodes) {
    auto& attributes = *node.mutable_attribute();
    for (onnx::AttributeProto& attribute : attributes) {
      if (attribute.has_g()) SwitchAll(*attribute.mutable_g()->mutable_node());
    }
    const std::optional<EvaluationForm> form = EvaluationFormOf(QualifiedName(node));
    if (!form) continue;
    Truncate(*node.mutable_input(), form->inputs);
    Truncate(*node.mutable_output(), form->outputs);
    const auto mode = std::ranges::find(attributes, kModeAttribute, &onnx::AttributeProto::name);
    if (mode != attributes.end()) attributes.erase(mode);
  }
}

}  // namespace

void SwitchToEvaluation(Node& node) {
  const std::optional<EvaluationForm> form = EvaluationFormOf(node.op);
  if (!form) return;
  Truncate(node.inputs, form->inputs);
  Truncate(node.outputs, form->outputs);
  node.attributes.Erase(kModeAttribute);
}

void SwitchToEvaluation(onnx::ModelProto& model) {
  SwitchAll(*model.mutable_graph()->mutable_node());
  for (auto& function : *model.mutable_functions()) SwitchAll(*function.mutable_node());
}

}  // namespace ortt
