#include "core/autodiff/stages.h"

#include <map>
#include <set>

namespace ortt {
namespace {

// The graph outputs that a value reaches, each given by the index of the node that writes it.
using Reach = std::set<int>;

// A stage that feeds another reaches either an earlier output, or a superset of the same ones.
struct FeedsFirst {
  bool operator()(const Reach& a, const Reach& b) const {
    if (*a.begin() != *b.begin()) return *a.begin() < *b.begin();
    return a.size() != b.size() ? a.size() > b.size() : a < b;
  }
};

}  // namespace

std::vector<Dims> FindStages(const Graph& graph, const Activity& activity) {
  const std::set<ValueId> outputs(graph.outputs.begin(), graph.outputs.end());
  std::vector<Reach> reaches(graph.values.size());
  std::map<Reach, std::vector<int>, FeedsFirst> stages;
  for (int index = static_cast<int>(graph.nodes.size()); index-- > 0;) {
    const Node& node = graph.nodes[index];
    const std::vector<bool>& needs = activity.Needs(index);
    if (needs.empty()) continue;
    Reach reach;
    for (const ValueId value : node.outputs) {
      if (outputs.contains(value) && activity.IsActive(value)) {
        reach.insert(index);
      } else {
        reach.merge(reaches[value]);
      }
    }
    for (size_t input = 0; input < needs.size(); ++input) {
      if (needs[input]) reaches[node.inputs[input]].insert(reach.begin(), reach.end());
    }
    stages[reach].push_back(index);
  }
  std::vector<Dims> ordered;
  for (const auto& [reach, indices] : stages)
    ordered.emplace_back(indices.rbegin(), indices.rend());
  return ordered;
}

}  // namespace ortt
