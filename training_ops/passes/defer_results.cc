#include "training_ops/passes/defer_results.h"

#include <algorithm>
#include <set>

#include "training_ops/passes/fuse_chains.h"

namespace ortt {

void DeferResults(Graph& graph, const Registry& registry) {
  const std::vector<int> producers = graph.Producers();
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  std::vector<bool> is_reduced(graph.values.size());
  std::set<int> deferred;
  const auto place = [&](const std::set<int>& indices) {
    for (const int index : indices) graph.nodes.push_back(std::move(nodes[index]));
  };
  for (int index = 0; index < std::ssize(nodes); ++index) {
    const Node& node = nodes[index];
    const OpDef& def = registry.Get(node.op);
    const bool stays_reduced =
        (def.view || def.elementwise) && std::ranges::any_of(node.inputs, [&](ValueId input) {
          return input != kNoValue && is_reduced[input] &&
                 Product(graph.shape(input)) == Product(graph.shape(node.outputs[0]));
        });
    for (const ValueId output : node.outputs) is_reduced[output] = stays_reduced || IsTotal(node);
    // An integer division may fail, and the order of errors must stay.
    const bool may_fail =
        (node.op == "Div" || node.op == "Mod") && !IsFloat(graph.values[node.outputs[0]].dtype);
    if (def.view || (stays_reduced && !may_fail)) {
      deferred.insert(index);
      continue;
    }
    std::set<int> due = {index};
    for (ValueIds pending = node.inputs; !pending.empty();) {
      const int producer = pending.back() == kNoValue ? -1 : producers[pending.back()];
      pending.pop_back();
      if (deferred.erase(producer) == 0) continue;
      due.insert(producer);
      pending.insert(pending.end(), nodes[producer].inputs.begin(), nodes[producer].inputs.end());
    }
    place(due);
  }
  place(deferred);
}

}  // namespace ortt
