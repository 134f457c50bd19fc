#include "core/passes/normalize.h"

#include <algorithm>

#include "core/passes/prune.h"

namespace ortt {
namespace {

// An input has no type if it comes from an unknown operator. The model is then refused anyway.
bool IsTyped(const Call& call) {
  return std::all_of(call.inputs.begin(), call.inputs.end(),
                     [](Value v) { return !v || v.dtype() != DType::kUnknown; });
}

class Expander final : public Builder {
 public:
  using Builder::Builder;

  Values Emit(const Call& call) override {
    const OpDef* def = registry().Find(call.op);
    const bool expands = def && def->expand && !def->expands_late && IsTyped(call);
    const Values expanded = expands ? def->expand(call) : Values();
    return expanded.empty() ? Builder::Emit(call) : expanded;
  }

  Values EmitAsOf(int opset, Call call) {
    if (const OpDef* def = registry().Find(call.op); def && def->since > opset && IsTyped(call)) {
      if (Values lifted = def->lift ? def->lift(call, opset) : Values(); !lifted.empty()) {
        return lifted;
      }
      call.op += Format(" of opset {}", opset);
    }
    return Emit(call);
  }
};

}  // namespace

Graph Normalize(const Model& model, const Registry& registry) {
  const Graph& source = model.graph;
  Graph graph{.values = source.values, .inputs = source.inputs};
  Expander builder(registry, graph);
  ValueIds renamed(source.values.size());
  for (ValueId value = 0; value < std::ssize(renamed); ++value) renamed[value] = value;

  for (Node node : source.nodes) {
    for (ValueId& value : node.inputs) value = value == kNoValue ? value : renamed[value];
    builder.set_node_name(node.name);
    try {
      const Values results = builder.EmitAsOf(model.opset, builder.CallOf(node));
      ORTT_CHECK(results.size() >= node.outputs.size(), "it has too many outputs");
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        if (node.outputs[i] == kNoValue) continue;
        renamed[node.outputs[i]] = results[i].id();
        std::string& name = graph.values[results[i].id()].name;
        if (name.empty()) name = source.values[node.outputs[i]].name;
      }
    } catch (const Error& error) {
      throw error.At(Describe(graph, node));
    }
  }

  std::vector<bool> taken(graph.values.size());
  for (const ValueId value : graph.inputs) taken[value] = true;
  for (const ValueId declared : source.outputs) {
    ValueId value = renamed[declared];
    builder.set_node_name(source.values[declared].name);
    if (taken[value] || graph.values[value].constant) {
      value = Op("Identity", {builder.Get(value)}).id();
    } else {
      taken[value] = true;
    }
    graph.values[value].name = source.values[declared].name;
    graph.values[value].declared_shape = source.values[declared].declared_shape;
    graph.outputs.push_back(value);
  }
  Prune(graph, registry);
  return graph;
}

}  // namespace ortt
