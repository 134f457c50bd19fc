#include "core/training/torch_exports.h"

#include <algorithm>
#include <sstream>

namespace ortt {
namespace {

bool IsAnonymous(const std::string& name) { return name.starts_with("onnx::"); }

// The node "/blocks/blocks.0/fc/MatMul" is in the module "blocks.0.fc.". Empty if it is in none.
std::string ModuleOf(const Node& node) {
  if (!node.name.starts_with('/')) return "";
  std::istringstream parts(node.name.substr(1, node.name.rfind('/')));
  std::string path, last;
  for (std::string part; std::getline(parts, part, '/'); last = part) {
    path +=
        (!last.empty() && part.starts_with(last + ".") ? part.substr(last.size() + 1) : part) + ".";
  }
  return path;
}

// The TorchScript exporter notes nothing, so a matrix is named after its bias, or after its node.
TorchNames GuessNames(const Graph& graph) {
  std::map<ValueId, std::string> modules;  // By the result of a product.
  for (const Node& node : graph.nodes) {
    if (node.op != "Add" || node.inputs[0] == kNoValue) continue;
    const std::string& bias = graph.values[node.inputs[0]].name;
    if (bias.ends_with(".bias")) modules[node.inputs[1]] = bias.substr(0, bias.rfind('.') + 1);
  }
  TorchNames names;
  for (const Node& node : graph.nodes) {
    if (node.op != "MatMul" && node.op != "Conv") continue;
    const std::string module =
        modules.contains(node.outputs[0]) ? modules[node.outputs[0]] : ModuleOf(node);
    for (size_t input = 1; input < node.inputs.size() && !module.empty(); ++input) {
      if (node.inputs[input] == kNoValue || !IsAnonymous(graph.values[node.inputs[input]].name))
        continue;
      names.emplace(graph.values[node.inputs[input]].name,
                    module + (input == 1 ? "weight" : "bias"));
    }
  }
  return names;
}

// A module's second call is in a scope of its own, such as "fc_1".
std::string WithoutCallNumbers(const std::string& name) {
  std::string plain;
  for (size_t at = 0; at < name.size(); ++at) {
    const size_t end = name.find_first_not_of("0123456789", at + 1);
    if (name[at] == '_' && end > at + 1 && end != std::string::npos && name[end] == '.') at = end;
    plain += name[at];
  }
  return plain;
}

}  // namespace

TorchNames FindTorchNames(const Model& model) {
  if (!model.provenance) return GuessNames(model.graph);
  TorchNames names;
  for (const auto& [name, sources] : model.provenance->folded_from) {
    for (const std::string& source : sources) names.emplace(name, source);
  }
  return names;
}

void UntieDuplicates(Model& model) {
  if (model.producer != "pytorch") return;
  const TorchNames names = FindTorchNames(model);
  const auto owner = [&](const std::string& name) {
    const auto found = names.find(name);
    return found == names.end() ? "" : WithoutCallNumbers(found->second);
  };
  Graph& graph = model.graph;
  std::erase_if(graph.nodes, [&](const Node& node) {
    if (node.op != "Identity" || node.inputs[0] == kNoValue || node.outputs[0] == kNoValue)
      return false;
    const ValueInfo source = graph.values[node.inputs[0]];
    ValueInfo& copy = graph.values[node.outputs[0]];
    if (!source.constant || !IsFloat(source.dtype)) return false;
    // A layer that is called twice has its matrix transposed twice, and those are one parameter.
    if (IsAnonymous(copy.name) && IsAnonymous(source.name) &&
        owner(copy.name) == owner(source.name))
      return false;
    copy = {copy.name, source.dtype, source.shape, source.constant};
    return true;
  });
}

std::optional<bool> IsParameter(const Model& model, const std::string& name, bool is_matrix) {
  if (!model.provenance) return std::nullopt;
  const auto& folded_from = model.provenance->folded_from;
  const auto is_listed = [&](const std::string& parameter) {
    return std::ranges::binary_search(model.provenance->parameters, parameter);
  };
  const auto folded = folded_from.find(name);
  // Folding batch norm into a convolution makes a bias that is named after the weight.
  const bool is_parameter =
      is_listed(name) || (name.ends_with("_bias") && is_listed(name.substr(0, name.rfind('_')))) ||
      (folded != folded_from.end() && std::ranges::any_of(folded->second, is_listed));
  // Some rewrites leave no note of what they have made.
  if (!is_parameter && is_matrix && folded == folded_from.end() && name.starts_with("val_"))
    return std::nullopt;
  return is_parameter;
}

}  // namespace ortt
