#include "core/runtime/partitioner.h"

#include "core/graph/analysis.h"

namespace ortt {

const Provider* FindProvider(const Providers& providers, const std::string& op) {
  for (const auto& provider : providers) {
    if (provider->Knows(op)) return provider.get();
  }
  return nullptr;
}

std::vector<Segment> Partition(const Graph& graph, const Registry& registry,
                               const Providers& providers) {
  const std::vector<bool> data_free = FindDataFreeValues(graph, registry);
  const std::vector<int> producers = graph.Producers();
  const auto needs_data_from = [&](const Segment& segment, const Node& node, const OpDef& def) {
    for (int index = 0; index < std::ssize(node.inputs); ++index) {
      const ValueId value = node.inputs[index];
      if (value == kNoValue || !def.IsSizeInput(index)) continue;
      if (!data_free[value] && producers[value] >= segment.first_node) return true;
    }
    return false;
  };

  std::vector<Segment> segments;
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    const OpDef& def = registry.Get(node.op);
    const Provider* provider =
        def.dynamic ? FindProvider(providers, node.op) : &PlanningProvider(providers);
    if (!provider) provider = providers.back().get();
    if (segments.empty() || segments.back().is_dynamic || def.dynamic ||
        needs_data_from(segments.back(), node, def)) {
      segments.push_back({provider, index, index, def.dynamic});
    }
    ++segments.back().end_node;
  }
  return segments;
}

}  // namespace ortt
