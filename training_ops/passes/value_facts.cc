#include "training_ops/passes/value_facts.h"

#include "core/graph/analysis.h"

namespace ortt {

ValueFacts::ValueFacts(const Graph& graph, const Registry& registry, const ValueIds& wrt)
    : activity_(graph, registry, wrt, graph.outputs),
      data_free_(FindDataFreeValues(graph, registry)),
      is_exposed_(graph.values.size()) {
  const auto expose = [&](const ValueIds& values) {
    for (const ValueId value : values) {
      if (value != kNoValue) is_exposed_[value] = true;
    }
  };
  expose(graph.inputs);
  expose(graph.outputs);
  for (const Node& node : graph.nodes) {
    if (!registry.Get(node.op).dynamic) continue;
    expose(node.inputs);
    expose(node.outputs);
  }
  // Backward saves what a view or a cast was made from.
  for (const Node& node : graph.nodes) {
    const OpDef& def = registry.Get(node.op);
    if ((def.rearranges || def.copies) && is_exposed_[node.inputs[0]]) expose(node.outputs);
  }
}

Value ValueFacts::SafeToSave(Value x) const { return IsExposed(x) ? Op("ortt::Clone", {x}) : x; }

}  // namespace ortt
