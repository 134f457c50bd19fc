#include "core/passes/prune.h"

#include <algorithm>

namespace ortt {

void Prune(Graph& graph, const Registry& registry) {
  std::vector<bool> live(graph.values.size());
  const auto keep = [&](const ValueIds& values) {
    for (const ValueId value : values) {
      if (value != kNoValue) live[value] = true;
    }
  };
  keep(graph.outputs);
  std::vector<Node> kept;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const OpDef* def = registry.Find(node->op);
    const bool is_read = std::any_of(node->outputs.begin(), node->outputs.end(),
                                     [&](ValueId value) { return live[value]; });
    if (!is_read && !(def && def->has_effects)) continue;
    keep(node->inputs);
    kept.push_back(std::move(*node));
  }
  std::reverse(kept.begin(), kept.end());
  graph.nodes = std::move(kept);
}

}  // namespace ortt
