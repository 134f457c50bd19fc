#include "core/training/weights.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <set>

namespace ortt {
namespace {

bool IsOneOf(const std::string& op, std::initializer_list<std::string_view> ops) {
  return std::find(ops.begin(), ops.end(), op) != ops.end();
}

// Whether the input configures the operator, as a bound, a ratio or a scale does.
bool IsSetting(const std::string& op, size_t input) {
  if (IsOneOf(op, {"Range", "OneHot"})) return true;
  if (IsOneOf(op, {"SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"})) return input > 1;
  return input > 0 && IsOneOf(op, {"Clip", "DequantizeLinear", "Dropout", "Pad", "Pow",
                                   "QuantizeLinear", "Resize", "Upsample"});
}

bool IsLayer(const std::string& op) {
  return op.ends_with("Normalization") ||
         IsOneOf(op, {"Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu"});
}

// Attention masks hide scores with infinities or huge numbers, which no weight holds.
bool IsMask(const Tensor& tensor) {
  return FindElement(tensor, [](double x) { return x <= -1e4; }) >= 0;
}

struct Uses {
  bool as_statistic = false;
  bool as_setting = false;
  bool as_data = false;
  bool in_layer = false;
};

std::vector<Uses> FindUses(const Graph& graph) {
  const std::vector<int> producers = graph.Producers();
  const auto producer = [&](ValueId value) {
    return value == kNoValue || producers[value] < 0 ? nullptr : &graph.nodes[producers[value]];
  };
  std::vector<Uses> uses(graph.values.size());
  for (const Node& node : graph.nodes) {
    if (IsOneOf(node.op, {"Identity", "Cast"})) continue;
    const bool adds_bias =
        node.op == "Add" && std::any_of(node.inputs.begin(), node.inputs.end(), [&](ValueId v) {
          return producer(v) && IsOneOf(producer(v)->op, {"MatMul", "Conv"});
        });
    for (size_t input = 0; input < node.inputs.size(); ++input) {
      ValueId value = node.inputs[input];
      while (producer(value) && IsOneOf(producer(value)->op, {"Identity", "Cast"})) {
        value = producer(value)->inputs[0];
      }
      if (value == kNoValue) continue;
      uses[value].as_statistic |= node.op == "BatchNormalization" && input > 2;
      (IsSetting(node.op, input) ? uses[value].as_setting : uses[value].as_data) = true;
      uses[value].in_layer |= adds_bias || IsLayer(node.op);
    }
  }
  return uses;
}

Role RoleOf(const Tensor& tensor, const Uses& uses) {
  if (uses.as_statistic) return Role::kStatistic;
  const bool is_number = tensor.shape().empty() || (tensor.count() == 1 && !uses.in_layer);
  const bool is_constant = is_number || tensor.count() == 0 || uses.as_setting || !uses.as_data;
  return is_constant || IsMask(tensor) ? Role::kConstant : Role::kWeight;
}

std::set<std::string> Matches(const Roles& roles, const std::string& pattern) {
  if (roles.contains(pattern)) return {pattern};
  std::set<std::string> names;
  for (const auto& [name, role] : roles) {
    if (role == Role::kWeight && fnmatch(pattern.c_str(), name.c_str(), 0) == 0) names.insert(name);
  }
  ORTT_CHECK(!names.empty(), "'{}' matches none of the model's weights", pattern);
  return names;
}

}  // namespace

std::string_view Name(Role role) {
  if (role == Role::kWeight) return "weight";
  if (role == Role::kFrozen) return "frozen";
  return role == Role::kStatistic ? "statistic" : "constant";
}

void UntieDuplicates(Model& model) {
  if (model.producer != "pytorch") return;
  Graph& graph = model.graph;
  std::erase_if(graph.nodes, [&](const Node& node) {
    if (node.op != "Identity" || node.inputs[0] == kNoValue || node.outputs[0] == kNoValue)
      return false;
    const Tensor source = graph.values[node.inputs[0]].constant;
    if (!source || !IsFloat(source.dtype())) return false;
    ValueInfo& copy = graph.values[node.outputs[0]];
    copy = {copy.name, source.dtype(), source.shape(), source};
    return true;
  });
}

Roles FindRoles(const Graph& graph) {
  const std::vector<Uses> uses = FindUses(graph);
  Roles roles;
  for (size_t value = 0; value < graph.values.size(); ++value) {
    const ValueInfo& info = graph.values[value];
    if (info.constant && IsFloat(info.dtype)) roles[info.name] = RoleOf(info.constant, uses[value]);
  }
  return roles;
}

Names ChooseTrainable(const Roles& roles, const std::optional<Names>& trainable,
                      const Names& frozen) {
  std::set<std::string> chosen;
  for (const auto& [name, role] : roles) {
    if (!trainable && role == Role::kWeight) chosen.insert(name);
  }
  for (const std::string& pattern : trainable.value_or(Names()))
    chosen.merge(Matches(roles, pattern));
  for (const std::string& pattern : frozen) {
    for (const std::string& name : Matches(roles, pattern)) chosen.erase(name);
  }
  for (const std::string& name : chosen) {
    ORTT_CHECK(roles.at(name) != Role::kStatistic,
               "'{}' is a batch-norm statistic, which gradients do not train", name);
    ORTT_CHECK(roles.at(name) != Role::kFrozen,
               "'{}' had no gradient when the model was exported, so it cannot be trained", name);
  }
  return {chosen.begin(), chosen.end()};
}

}  // namespace ortt
