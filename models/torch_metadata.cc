#include "models/torch_metadata.h"

#include <array>
#include <set>

#include "core/graph/onnx_tensors.h"

namespace ortt {
namespace {

using Properties = google::protobuf::RepeatedPtrField<onnx::StringStringEntryProto>;

std::string_view Property(const Properties& properties, std::string_view key) {
  for (const auto& entry : properties) {
    if (entry.key() == key) return entry.value();
  }
  return {};
}

// The texts in single quotes that come straight after `lead`.
Names Quoted(std::string_view text, const std::string& lead = "") {
  Names found;
  for (size_t at = 0; (at = text.find(lead + "'", at)) != std::string_view::npos; ++at) {
    const size_t start = at + lead.size() + 1;
    at = std::min(text.find('\'', start), text.size());
    found.emplace_back(text.substr(start, at - start));
  }
  return found;
}

// The name that the tensor at this input would have in the module that the node came from.
std::string OwnName(const onnx::NodeProto& node, int input) {
  constexpr std::array kNormalization = {"", "weight", "bias", "running_mean", "running_var"};
  const Names scopes = Quoted(Property(node.metadata_props(), "pkg.torch.onnx.name_scopes"));
  if (scopes.size() < 2) return "";
  const std::string& name = node.input(input);
  const bool is_norm =
      node.op_type().ends_with("Normalization") && input < std::ssize(kNormalization);
  return scopes[scopes.size() - 2] + "." +
         (is_norm ? kNormalization[input] : name.substr(name.rfind('.') + 1));
}

// The exporter stores small, equal tensors once, such as the all-ones weights of two untrained
// layer norms. `lost` starts as the names of all the module's parameters and buffers, and is
// narrowed to those that the graph lacks. Returns whether any of them was restored.
bool RestoreMerged(onnx::GraphProto& graph, std::set<std::string> lost) {
  // For each stored parameter or buffer: the names that the modules which read it would give it.
  std::map<std::string, std::set<std::string>> owners;
  for (const auto& initializer : graph.initializer()) {
    if (lost.erase(initializer.name()) > 0) owners[initializer.name()];
  }
  for (const auto& input : graph.input()) lost.erase(input.name());
  for (const auto& node : graph.node()) {
    for (int input = 0; input < node.input_size(); ++input) {
      const auto stored = owners.find(node.input(input));
      if (stored != owners.end()) stored->second.insert(OwnName(node, input));
    }
    for (const std::string& name : node.output()) lost.erase(name);
  }
  google::protobuf::RepeatedPtrField<onnx::NodeProto> nodes;
  std::map<std::string, std::string> restored;
  for (onnx::NodeProto& node : *graph.mutable_node()) {
    for (int input = 0; input < node.input_size(); ++input) {
      const std::string source = node.input(input);
      if (!owners.contains(source) || owners.at(source).size() < 2) continue;
      const std::string own = OwnName(node, input);
      if (!lost.contains(own)) continue;
      if (restored.emplace(own, source).second) {
        onnx::NodeProto& copy = *nodes.Add();
        copy.set_op_type("Identity");
        copy.add_input(source);
        copy.add_output(own);
      }
      if (restored.at(own) == source) node.set_input(input, own);
    }
    *nodes.Add() = std::move(node);
  }
  graph.mutable_node()->Swap(&nodes);
  return !restored.empty();
}

}  // namespace

std::optional<Provenance> ApplyTorchMetadata(Model& model) {
  onnx::ModelProto proto = SkeletonOf(model);
  onnx::GraphProto& graph = *proto.mutable_graph();
  const std::string_view signature =
      Property(graph.metadata_props(), "pkg.torch.export.ExportedProgram.graph_signature");
  if (signature.empty()) return std::nullopt;
  Provenance provenance{.parameters = Quoted(signature, "PARAMETER target=")};
  std::ranges::sort(*provenance.parameters);
  for (const auto& value : graph.value_info()) {
    for (const std::string& source :
         Quoted(Property(value.metadata_props(), "pkg.onnxscript.optimizer.folded_from")))
      provenance.sources.emplace(value.name(), source);
  }
  std::set<std::string> state(provenance.parameters->begin(), provenance.parameters->end());
  for (std::string& name : Quoted(signature, "BUFFER target=")) state.insert(std::move(name));
  if (RestoreMerged(graph, std::move(state))) model = LoadSkeleton(std::move(proto), model);
  return provenance;
}

}  // namespace ortt
