#include "core/passes/merge_duplicates.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace ortt {
namespace {

// For each value, the first constant that is equal to it, or else itself.
ValueIds FirstEqualConstants(const Graph& graph) {
  ValueIds firsts(graph.values.size());
  std::iota(firsts.begin(), firsts.end(), 0);
  std::map<std::tuple<DType, Dims, std::string>, ValueId> seen;
  for (ValueId& value : firsts) {
    if (!IsSmallConstant(graph.values[value])) continue;
    const Tensor& constant = graph.values[value].constant;
    value = seen.try_emplace({constant.dtype(), constant.shape(), constant.ToBytes()}, value)
                .first->second;
  }
  return firsts;
}

}  // namespace

void MergeDuplicates(Graph& graph, const Registry& registry) {
  ValueIds merged = FirstEqualConstants(graph);
  const auto merge = [&](ValueIds& values) {
    for (ValueId& value : values) value = value == kNoValue ? value : merged[value];
  };
  std::vector<Node> kept;
  std::map<std::pair<ValueIds, std::string>, std::vector<size_t>> by_call;
  for (Node& node : graph.nodes) {
    merge(node.inputs);
    std::vector<size_t>& earlier = by_call[{node.inputs, node.op}];
    const auto twin = std::ranges::find_if(earlier, [&](size_t index) {
      return kept[index].attributes == node.attributes &&
             kept[index].outputs.size() == node.outputs.size();
    });
    if (twin != earlier.end()) {
      for (size_t i = 0; i < node.outputs.size(); ++i)
        merged[node.outputs[i]] = kept[*twin].outputs[i];
      continue;
    }
    if (!registry.Get(node.op).has_effects) earlier.push_back(kept.size());
    kept.push_back(std::move(node));
  }
  graph.nodes = std::move(kept);
  merge(graph.outputs);
}

}  // namespace ortt
