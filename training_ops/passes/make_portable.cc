#include "training_ops/passes/make_portable.h"

#include <map>
#include <numeric>

#include "core/passes/prune.h"

namespace ortt {
namespace {

class Rewriter final : public Builder {
 public:
  Rewriter(const Registry& registry, Graph& graph, bool is_body)
      : Builder(registry, graph), is_body_(is_body) {}

  Values Emit(const Call& call) override {
    if (call.op != "ortt::Uniform" && call.op != "ortt::Kept") return Replaced(call);
    // ONNX's random operators take no seed input, so draws that must agree have to share one node.
    if (is_body_) Fail<ErrorKind::kUnsupported>("a random draw in a body has no portable form");
    Values& drawn = draws_[{call[0].id(), call.attributes.Get<int64_t>("stream")}];
    if (drawn.empty()) drawn = Replaced(call);
    return drawn;
  }

 private:
  Values Replaced(const Call& call) {
    const OpDef& def = registry().Get(call.op);
    const Values results = def.portable ? def.portable(call) : Values();
    return results.empty() ? Builder::Emit(call) : results;
  }

  bool is_body_;
  std::map<std::pair<ValueId, int64_t>, Values> draws_;
};

Graph Rewritten(const Graph& source, const Registry& registry, bool is_body, std::string& gaps) {
  Graph graph{.values = source.values, .inputs = source.inputs, .opset = source.opset};
  Rewriter builder(registry, graph, is_body);
  ValueIds renamed(source.values.size());
  std::iota(renamed.begin(), renamed.end(), 0);
  for (Node node : source.nodes) {
    for (ValueId& value : node.inputs) value = value == kNoValue ? value : renamed[value];
    for (const auto& [name, body] : node.attributes.Bodies()) {
      node.attributes.Set(
          name, std::make_shared<const Graph>(Rewritten(*body, registry, /*is_body=*/true, gaps)));
    }
    builder.set_node_name(node.name);
    const Values results = builder.Emit(builder.CallOf(node));
    for (size_t i = 0; i < node.outputs.size(); ++i) renamed[node.outputs[i]] = results.at(i).id();
  }
  for (const ValueId value : source.outputs) {
    graph.nodes.push_back({"Identity", {renamed[value]}, {value}, {}, source.values[value].name});
  }
  graph.outputs = source.outputs;
  Prune(graph, registry);
  for (const Node& node : graph.nodes) {
    if (node.op.find("::") == std::string::npos) continue;
    const bool is_gradient = node.op == "ortt::Vjp";
    gaps += Format("\n  {}{}: '{}'", is_gradient ? "the gradient of " : "",
                   is_gradient ? node.attributes.Get<std::string>("op") : node.op, node.name);
  }
  return graph;
}

}  // namespace

Graph MakePortable(const Graph& graph, const Registry& registry) {
  std::string gaps;
  Graph portable = Rewritten(graph, registry, /*is_body=*/false, gaps);
  if (gaps.empty()) return portable;
  Fail<ErrorKind::kUnsupported>("these have no form in standard operators:{}", gaps);
}

}  // namespace ortt
