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
  bool as_data = false;  // Other than to shift or scale the model's input.
  bool in_layer = false;
  bool as_matrix = false;

  void Join(const Uses& other) {
    as_statistic |= other.as_statistic;
    as_setting |= other.as_setting;
    as_data |= other.as_data;
    in_layer |= other.in_layer;
    as_matrix |= other.as_matrix;
  }
};

class UseFinder {
 public:
  UseFinder(const Graph& graph, const ValueIds& data)
      : graph_(graph),
        producers_(graph.Producers()),
        uses_(graph.values.size()),
        is_raw_(graph.values.size()) {
    for (const ValueId value : data) is_raw_[value] = true;
  }

  std::vector<Uses> Find() && {
    for (const Node& node : graph_.nodes) {
      if (IsOneOf(node.op, {"Identity", "Cast"})) {
        for (const ValueId output : node.outputs) sources_[output] = Source(node.inputs[0]);
        continue;
      }
      if (NoteBodies(node)) continue;
      const bool standardizes = Standardizes(node);
      const bool adds_bias =
          node.op == "Add" && std::any_of(node.inputs.begin(), node.inputs.end(), [&](ValueId v) {
            return Producer(v) && IsOneOf(Producer(v)->op, {"MatMul", "Conv"});
          });
      for (size_t input = 0; input < node.inputs.size(); ++input) {
        const bool is_setting = IsSetting(node.op, input);
        Note(node.inputs[input],
             {.as_statistic = node.op == "BatchNormalization" && input > 2,
              .as_setting = is_setting,
              .as_data = !is_setting && !standardizes,
              .in_layer = adds_bias || IsLayer(node.op),
              .as_matrix = input == 1 && IsOneOf(node.op, {"Conv", "Gemm", "MatMul"})});
      }
    }
    return std::move(uses_);
  }

 private:
  const Node* Producer(ValueId value) const {
    return value == kNoValue || producers_[value] < 0 ? nullptr : &graph_.nodes[producers_[value]];
  }

  ValueId Source(ValueId value) const {
    return sources_.contains(value) ? sources_.at(value) : value;
  }

  void Note(ValueId value, const Uses& uses) {
    if (value = Source(value); value != kNoValue) uses_[value].Join(uses);
  }

  // As in (x - mean) / deviation, straight on an input.
  bool Standardizes(const Node& node) {
    const bool is_step =
        IsOneOf(node.op, {"Sub", "Div"}) && node.inputs[0] != kNoValue && is_raw_[node.inputs[0]];
    if (is_step && node.outputs[0] != kNoValue) is_raw_[node.outputs[0]] = true;
    return is_step;
  }

  // A body's last inputs are its node's.
  bool NoteBodies(const Node& node) {
    const auto captured = static_cast<size_t>(node.attributes.Int(kCaptured, 0));
    for (const auto& [name, body] : node.attributes.Bodies()) {
      const std::vector<Uses> inner = UseFinder(*body, {}).Find();
      const size_t shared = std::min({captured, node.inputs.size(), body->inputs.size()});
      for (size_t back = 1; back <= node.inputs.size(); ++back) {
        Note(node.inputs[node.inputs.size() - back],
             back <= shared ? inner[body->inputs[body->inputs.size() - back]]
                            : Uses{.as_data = true});
      }
    }
    return captured > 0;
  }

  const Graph& graph_;
  std::vector<int> producers_;
  std::vector<Uses> uses_;
  std::vector<bool> is_raw_;
  std::unordered_map<ValueId, ValueId> sources_;  // What each copy or cast was first made from.
};

// `is_parameter` is what the exporter has noted, if anything.
Role RoleOf(const Tensor& tensor, const Uses& uses, std::optional<bool> is_parameter) {
  if (uses.as_statistic) return Role::kStatistic;
  if (is_parameter) return *is_parameter ? Role::kWeight : Role::kConstant;
  const bool is_number = tensor.shape().empty() || (tensor.count() == 1 && !uses.in_layer);
  const bool is_constant = is_number || tensor.count() == 0 || uses.as_setting || !uses.as_data;
  return is_constant || IsMask(tensor) ? Role::kConstant : Role::kWeight;
}

std::set<std::string> Matches(const Roles& roles, const TorchNames& aliases,
                              const std::string& pattern) {
  if (roles.contains(pattern)) return {pattern};
  const auto matches = [&](const std::string& name) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  };
  std::set<std::string> names;
  for (const auto& [name, role] : roles) {
    const auto [first, last] = aliases.equal_range(name);
    const bool is_named = matches(name) || std::any_of(first, last, [&](auto& alias) {
                            return matches(alias.second);
                          });
    if (role == Role::kWeight && is_named) names.insert(name);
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

Roles FindRoles(const Model& model) {
  const Graph& graph = model.graph;
  const std::vector<Uses> uses = UseFinder(graph, graph.inputs).Find();
  Roles roles;
  for (size_t value = 0; value < graph.values.size(); ++value) {
    const ValueInfo& info = graph.values[value];
    if (info.constant && IsFloat(info.dtype)) {
      roles[info.name] =
          RoleOf(info.constant, uses[value], IsParameter(model, info.name, uses[value].as_matrix));
    }
  }
  return roles;
}

Names ChooseTrainable(const Roles& roles, const TorchNames& aliases,
                      const std::optional<Names>& trainable, const Names& frozen) {
  std::set<std::string> chosen;
  for (const auto& [name, role] : roles) {
    if (!trainable && role == Role::kWeight) chosen.insert(name);
  }
  for (const std::string& pattern : trainable.value_or(Names()))
    chosen.merge(Matches(roles, aliases, pattern));
  for (const std::string& pattern : frozen) {
    for (const std::string& name : Matches(roles, aliases, pattern)) chosen.erase(name);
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
