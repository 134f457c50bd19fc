#include "models/torch_exports.h"

#include <algorithm>
#include <sstream>

#include "models/torch_metadata.h"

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

// The TorchScript exporter records no sources, so a matrix's name is guessed from the name of its
// bias, or else from the name of its node.
Provenance GuessProvenance(const Graph& graph) {
  std::map<ValueId, std::string> modules;  // Keyed by the value that the bias is added to.
  for (const Node& node : graph.nodes) {
    if (node.op != "Add" || node.inputs[0] == kNoValue) continue;
    const std::string& bias = graph.values[node.inputs[0]].name;
    if (bias.ends_with(".bias")) modules[node.inputs[1]] = bias.substr(0, bias.rfind('.') + 1);
  }
  Provenance guessed;
  for (const Node& node : graph.nodes) {
    if (node.op != "MatMul" && node.op != "Conv") continue;
    const std::string module =
        modules.contains(node.outputs[0]) ? modules[node.outputs[0]] : ModuleOf(node);
    for (size_t input = 1; input < node.inputs.size() && !module.empty(); ++input) {
      if (node.inputs[input] == kNoValue || !IsAnonymous(graph.values[node.inputs[input]].name))
        continue;
      guessed.sources.emplace(graph.values[node.inputs[input]].name,
                              module + (input == 1 ? "weight" : "bias"));
    }
  }
  return guessed;
}

// The exporter gives a module's later calls scopes of their own, such as "fc_1". This drops the
// number.
std::string WithoutCallNumbers(const std::string& name) {
  std::string plain;
  for (size_t at = 0; at < name.size(); ++at) {
    const size_t end = name.find_first_not_of("0123456789", at + 1);
    if (name[at] == '_' && end > at + 1 && end != std::string::npos && name[end] == '.') at = end;
    plain += name[at];
  }
  return plain;
}

// Turns each Identity node that copies a float initializer into an initializer of its own.
void UntieDuplicates(Graph& graph, const Provenance& provenance) {
  const auto owner = [&](const std::string& name) {
    const auto found = provenance.sources.find(name);
    return found == provenance.sources.end() ? "" : WithoutCallNumbers(found->second);
  };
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

}  // namespace

std::optional<bool> Provenance::IsParameter(const std::string& name, bool is_matrix) const {
  if (!parameters) return std::nullopt;
  const auto is_listed = [&](const std::string& parameter) {
    return std::ranges::binary_search(*parameters, parameter);
  };
  const auto [first, last] = sources.equal_range(name);
  // Folding batch norm into a convolution makes a bias that is named after the weight.
  const bool is_parameter =
      is_listed(name) || (name.ends_with("_bias") && is_listed(name.substr(0, name.rfind('_')))) ||
      std::any_of(first, last, [&](const auto& source) { return is_listed(source.second); });
  // Some of the exporter's rewrites make a matrix without recording its source.
  if (!is_parameter && is_matrix && first == last && name.starts_with("val_")) return std::nullopt;
  return is_parameter;
}

Provenance RestoreParameters(Model& model) {
  std::optional<Provenance> provenance = ApplyTorchMetadata(model);
  if (!provenance) provenance = GuessProvenance(model.graph);
  if (model.producer == "pytorch") UntieDuplicates(model.graph, *provenance);
  return std::move(*provenance);
}

}  // namespace ortt
