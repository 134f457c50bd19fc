#include "core/runtime/support.h"

#include <map>

#include "core/autodiff/activity.h"
#include "core/runtime/partitioner.h"

namespace ortt {

void CheckSupport(const Graph& graph, const Registry& registry, const Providers& providers,
                  const ValueIds& wrt, const ValueIds& outputs) {
  const Activity activity(graph, registry, wrt, outputs);
  std::map<std::string, std::string> nodes_by_gap;
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    const OpDef* def = registry.Find(node.op);
    const bool runs = def && (def->view || def->expand || def->lower ||
                              FindProvider(providers, node.op) != nullptr);
    const bool trains = activity.Needs(index).empty() || (def && def->gradient);
    if (runs && trains) continue;
    const char* gap = runs ? "no gradient" : trains ? "no kernel" : "no kernel and no gradient";
    std::string& nodes = nodes_by_gap[Format("{} has {}", node.op, gap)];
    nodes += Format("{}'{}'", nodes.empty() ? "" : ", ", node.name);
  }
  if (nodes_by_gap.empty()) return;
  std::string lines;
  for (const auto& [gap, nodes] : nodes_by_gap) lines += Format("\n  {}: {}", gap, nodes);
  Fail<ErrorKind::kUnsupported>("the model uses operators that are not supported:{}", lines);
}

}  // namespace ortt
