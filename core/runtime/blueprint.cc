#include "core/runtime/blueprint.h"

#include <algorithm>

#include "core/base/switches.h"
#include "core/graph/analysis.h"
#include "core/passes/merge_duplicates.h"
#include "core/runtime/specialize.h"

namespace ortt {
namespace {

void AppendContents(const Tensor& tensor, Dims& key) {
  const std::string bytes = tensor.ToBytes();
  const size_t start = key.size();
  key.resize(start + CeilDiv(std::ssize(bytes), sizeof(int64_t)));
  bytes.copy(reinterpret_cast<char*>(key.data() + start), bytes.size());
}

bool IsSameNode(const Node& a, const Node& b) {
  return std::tie(a.op, a.inputs, a.outputs, a.attributes) ==
         std::tie(b.op, b.inputs, b.outputs, b.attributes);
}

bool IsSameValue(const ValueInfo& a, const ValueInfo& b) {
  if (a.dtype != b.dtype || a.is_donated != b.is_donated) return false;
  if (a.constant == b.constant) return true;
  return IsSmallConstant(a) && IsSmallConstant(b) && a.shape == b.shape &&
         a.constant.ToBytes() == b.constant.ToBytes();
}

}  // namespace

Blueprint::Blueprint(Graph graph, std::vector<Ownership> ownership, Toolchain toolchain)
    : graph_(std::move(graph)),
      ownership_(std::move(ownership)),
      toolchain_(std::move(toolchain)),
      is_size_(FindSizeValues(graph_, *toolchain_.registry)),
      has_device_(PlanningProvider(toolchain_.providers).device()->memory() != nullptr) {
  // A GPU plan shares its uploads among all layers, so its repeated layers are not planned apart.
  if (IsEnabled("share-plans") && !has_device_)
    repeats_ = FindRepeats(graph_, *toolchain_.registry);
}

bool Blueprint::Matches(const Graph& graph, const std::vector<Ownership>& ownership) const {
  return ownership == ownership_ && graph.inputs == graph_.inputs &&
         graph.outputs == graph_.outputs &&
         std::ranges::equal(graph.nodes, graph_.nodes, IsSameNode) &&
         std::ranges::equal(graph.values, graph_.values, IsSameValue);
}

Dims Blueprint::Key(const Tensors& inputs, int threads) const {
  Dims key = {threads};
  key.reserve(8 * inputs.size());
  for (size_t index = 0; index < inputs.size(); ++index) {
    const Tensor& tensor = inputs[index];
    key.push_back(tensor ? tensor.layout().rank() : -1);
    if (!tensor) continue;
    key.push_back(reinterpret_cast<int64_t>(tensor.memory()));
    key.insert(key.end(), tensor.shape().begin(), tensor.shape().end());
    key.insert(key.end(), tensor.layout().strides.begin(), tensor.layout().strides.end());
    if (IsSize(index) || (has_device_ && IsSavedShape(graph_.values[graph_.inputs[index]], tensor)))
      AppendContents(tensor, key);
  }
  return key;
}

std::shared_ptr<const Plan> Blueprint::PlanFor(const Dims& key, const Tensors& inputs,
                                               int threads) const {
  return plans_.GetOrMake(key, [&] {
    const Target target(*toolchain_.registry, toolchain_.providers, threads);
    Graph specialized = Specialize(graph_, inputs, target, repeats_);
    target.device->Optimize(specialized, *toolchain_.registry);
    return std::make_shared<Plan>(MakePlan(std::move(specialized), inputs, ownership_, target));
  });
}

std::shared_ptr<const Blueprint> BlueprintPool::For(Graph graph, std::vector<Ownership> ownership,
                                                    const Toolchain& toolchain,
                                                    std::vector<std::string>& names) {
  // A longer search would be quadratic in a graph of many unequal segments.
  constexpr size_t kMostCandidates = 32;
  // Merge first, or each repeated layer would compute its own copy of what they have in common.
  MergeDuplicates(graph, *toolchain.registry);
  for (Node& node : graph.nodes)
    names.push_back(std::exchange(node.name, std::to_string(names.size())));
  auto& candidates = by_node_count_[graph.nodes.size()];
  for (const auto& candidate : candidates) {
    if (candidate->Matches(graph, ownership)) return candidate;
  }
  auto made = std::make_shared<const Blueprint>(std::move(graph), std::move(ownership), toolchain);
  if (candidates.size() == kMostCandidates) candidates.erase(candidates.begin());
  if (IsEnabled("share-plans")) candidates.push_back(made);
  return made;
}

}  // namespace ortt
