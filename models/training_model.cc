#include "models/training_model.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "training_ops/definitions/formulas.h"

namespace ortt {
namespace {

constexpr std::string_view kFormatVersion = "1";

// An identity operator whose gradient rule emits the backward nodes that the file stores.
// Inputs: the model's seeded outputs, the differentiated values, and the values that backward
// reads. Outputs: the seeded outputs, unchanged. The attribute "body" takes a gradient for each
// output and then the values that backward reads, and gives the gradients of the differentiated
// values.
constexpr const char* kStoredBackward = "internal::StoredBackward";

const Graph& BodyOf(const Call& call) { return *call.attributes.Get<Subgraph>("body"); }

// Emits a node of the body, unless it depends on a gradient that does not exist.
Values Replay(const Node& node, const Values& known, Builder& builder) {
  const OpDef& def = builder.registry().Get(node.op);
  const size_t required = def.has_effects ? 0 : def.optional_gradients_from.value_or(INT32_MAX);
  Call call{&builder, node.op, {}, node.attributes, static_cast<int>(node.outputs.size())};
  bool has_gradient = required >= node.inputs.size();
  for (const ValueId value : node.inputs) {
    const bool is_required = call.inputs.size() < required;
    call.inputs.push_back(value == kNoValue ? Value() : known[value]);
    if (is_required && value != kNoValue && !call.inputs.back()) return Values(node.outputs.size());
    has_gradient |= !is_required && call.inputs.back();
  }
  if (node.op == "ortt::Accumulate") std::erase_if(call.inputs, [](Value term) { return !term; });
  return has_gradient ? builder.Emit(call) : Values(node.outputs.size());
}

Values StoredGradient(const Backward& g) {
  const Graph& body = BodyOf(g);
  const size_t seeds = g.outputs.size();
  Values known(body.values.size());
  for (size_t value = 0; value < known.size(); ++value) {
    if (body.values[value].constant)
      known[value] = g.builder->Constant(body.values[value].constant);
  }
  for (size_t index = 0; index < body.inputs.size(); ++index) {
    known[body.inputs[index]] = index < seeds ? g.gradients[index] : g[index + body.outputs.size()];
  }
  for (const Node& node : body.nodes) {
    g.builder->set_node_name(node.name);
    const Values results = Replay(node, known, *g.builder);
    for (size_t index = 0; index < results.size(); ++index)
      known[node.outputs[index]] = results[index];
  }
  Values gradients(seeds);
  for (const ValueId value : body.outputs) {
    const Value primal = g[gradients.size()];
    gradients.push_back(known[value] ? known[value] : Zeros(primal, primal));
  }
  return gradients;
}

// A node belongs to forward if the model's outputs need it, or if it has effects and depends on no
// gradient.
std::vector<bool> FindForwardNodes(const Graph& graph, const ValueIds& seeds,
                                   const Registry& registry) {
  const auto any = [](const ValueIds& values, const std::vector<bool>& flags) {
    return std::ranges::any_of(values, [&](auto v) { return v != kNoValue && flags[v]; });
  };
  const auto mark = [](const ValueIds& values, std::vector<bool>& flags) {
    for (const ValueId value : values) {
      if (value != kNoValue) flags[value] = true;
    }
  };
  std::vector<bool> after_seed(graph.values.size());
  std::vector<bool> needed(graph.values.size());
  mark(seeds, after_seed);
  for (const Node& node : graph.nodes) {
    if (any(node.inputs, after_seed)) mark(node.outputs, after_seed);
  }
  mark(graph.outputs, needed);
  ORTT_CHECK(!any(graph.outputs, after_seed), "an output of the model depends on a gradient");
  std::vector<bool> is_forward(graph.nodes.size());
  for (size_t index = graph.nodes.size(); index-- > 0;) {
    const Node& node = graph.nodes[index];
    const bool is_effect = registry.Get(node.op).has_effects && !any(node.inputs, after_seed);
    is_forward[index] = is_effect || any(node.outputs, needed);
    if (is_forward[index]) mark(node.inputs, needed);
  }
  return is_forward;
}

// Removes and returns the `count` values that come just before the last `after` values.
ValueIds Take(ValueIds& values, size_t count, size_t after) {
  ORTT_CHECK(count + after <= values.size(), "the training model does not match its manifest");
  const auto end = values.end() - static_cast<int64_t>(after);
  ValueIds taken(end - static_cast<int64_t>(count), end);
  values.erase(end - static_cast<int64_t>(count), end);
  return taken;
}

}  // namespace

std::optional<Manifest> ReadManifest(const Model& model) {
  const auto version = model.metadata.find("ortt.format_version");
  if (version == model.metadata.end()) return std::nullopt;
  if (version->second != kFormatVersion) {
    Fail<ErrorKind::kUnsupported>("this training model has format {}, and this library reads {}",
                                  version->second, kFormatVersion);
  }
  try {
    const auto json = nlohmann::json::parse(model.metadata.at("ortt.manifest"));
    return Manifest{json.at("seeded"), json.at("differentiated"), json.at("updates"),
                    json.at("state"), json.at("aliases")};
  } catch (const std::exception& error) {
    Fail("the training model's manifest is damaged: {}", error.what());
  }
}

Network MakeStoredNetwork(Model model, const Manifest& manifest, const Registry& registry) {
  // MakeNetwork expects the updates to be the last outputs, so the gradients move to the front.
  ValueIds& declared = model.graph.outputs;
  const ValueIds moved = Take(declared, manifest.differentiated.size(), 0);
  ORTT_CHECK(manifest.updates.size() <= declared.size(), "the manifest lists too many updates");
  declared.insert(declared.begin(), moved.begin(), moved.end());
  Names weights = manifest.state;
  weights.insert(weights.end(), manifest.updates.begin(), manifest.updates.end());
  Network network =
      MakeNetwork(std::move(model), weights, manifest.updates, Mode::kAsExported, registry);
  Graph& graph = network.graph;
  const ValueIds gradients = Take(graph.outputs, moved.size(), graph.outputs.size() - moved.size());
  ValueIds read = Take(graph.inputs, manifest.seeded.size(), network.weights.size());

  const std::vector<bool> is_forward = FindForwardNodes(graph, read, registry);
  GraphExtractor backward(graph);
  std::vector<Node> forward;
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    is_forward[index] ? forward.push_back(graph.nodes[index])
                      : backward.AddNode(graph.nodes[index]);
  }
  Node node{.op = kStoredBackward, .name = "backward"};
  node.attributes.Set("body", std::make_shared<const Graph>(backward.Finish(read, gradients)));
  for (const std::string& name : manifest.seeded) {
    const ValueId output = FindValue(graph, network.outputs(), name, "output");
    node.inputs.push_back(output);
    node.outputs.push_back(graph.AddValue(ValueInfo(graph.values[output])));
    std::ranges::replace(graph.outputs, output, node.outputs.back());
  }
  const ValueIds leaves =
      FindValues(graph, graph.inputs, manifest.differentiated, "parameter or input");
  node.inputs.insert(node.inputs.end(), leaves.begin(), leaves.end());
  node.inputs.insert(node.inputs.end(), read.begin() + std::ssize(manifest.seeded), read.end());
  forward.push_back(std::move(node));
  graph.nodes = std::move(forward);
  return network;
}

void DefineStoredBackward(Registry& registry) {
  registry.Add({
      .name = kStoredBackward,
      .type = [](const Call& c, int output) { return c[output].dtype(); },
      .lower = [](const Call& c) { return c.inputs; },
      .gradient = StoredGradient,
      .passes =
          [](const Call& c, int input, int) {
            return input >= c.output_count &&
                   input < c.output_count + std::ssize(BodyOf(c).outputs);
          },
  });
}

}  // namespace ortt
