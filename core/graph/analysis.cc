#include "core/graph/analysis.h"

#include <algorithm>

namespace ortt {

std::vector<bool> FindDataFreeValues(const Graph& graph, const Registry& registry) {
  std::vector<bool> data_free;
  for (const ValueInfo& info : graph.values) data_free.push_back(info.constant || info.holds_sizes);
  for (const Node& node : graph.nodes) {
    const OpDef& def = registry.Get(node.op);
    const bool inputs_free =
        std::ranges::all_of(node.inputs, [&](ValueId v) { return v == kNoValue || data_free[v]; });
    for (const ValueId value : node.outputs) {
      data_free[value] = def.reads_shape_only || (inputs_free && !def.dynamic);
    }
  }
  return data_free;
}

std::vector<bool> FindSizeValues(const Graph& graph, const Registry& registry) {
  std::vector<bool> is_size(graph.values.size());
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const OpDef& def = registry.Get(node->op);
    const bool folds =
        !def.reads_shape_only &&
        std::ranges::any_of(node->outputs, [&](ValueId value) { return is_size[value]; });
    for (int index = 0; index < std::ssize(node->inputs); ++index) {
      if (node->inputs[index] == kNoValue) continue;
      if (folds || def.IsSizeInput(index)) is_size[node->inputs[index]] = true;
    }
  }
  return is_size;
}

}  // namespace ortt
