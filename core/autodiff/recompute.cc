#include "core/autodiff/recompute.h"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "core/base/switches.h"
#include "core/graph/analysis.h"

namespace ortt {

Repeatable::Repeatable(const Graph& forward, const Registry& registry, int output_count)
    : forward_(forward), producers_(forward.values.size(), -1) {
  const std::vector<bool> data_free = FindDataFreeValues(forward, registry);
  const std::set<ValueId> outputs(forward.outputs.begin(), forward.outputs.begin() + output_count);
  for (int index = 0; index < std::ssize(forward.nodes); ++index) {
    const Node& node = forward.nodes[index];
    const OpDef& def = registry.Get(node.op);
    const bool is_fixed = std::ranges::any_of(
        node.outputs, [&](ValueId value) { return outputs.contains(value) || data_free[value]; });
    if (is_fixed || def.dynamic || def.has_effects || def.is_never_repeated) continue;
    for (const ValueId value : node.outputs) producers_[value] = index;
  }
}

std::set<int> Repeatable::Chain(ValueId value, const std::function<bool(ValueId)>& is_kept) const {
  std::set<int> chain;
  for (ValueIds pending = {value}; !pending.empty();) {
    const int index = Producer(pending.back());
    pending.pop_back();
    if (index < 0 || !chain.insert(index).second) continue;
    for (const ValueId input : forward_.nodes[index].inputs) {
      if (input != kNoValue && !is_kept(input)) pending.push_back(input);
    }
  }
  return chain;
}

Recomputation::Recomputation(const Graph& forward, const Registry& registry, const ValueIds& needed,
                             int output_count, const ValueIds& dropped)
    : forward_(forward), repeated_by_(forward.values.size(), -1) {
  const std::vector<bool> data_free = FindDataFreeValues(forward, registry);
  const Repeatable repeatable(forward, registry, output_count);
  const auto may_repeat = [&, is_enabled = IsEnabled("recompute")](const Node& node) {
    return is_enabled && node.outputs.size() == 1 && repeatable.Producer(node.outputs[0]) >= 0;
  };

  // Mark what backward will have. For a view or a cast from a half type, the inputs are saved.
  std::vector<bool> at_hand(forward.values.size());
  for (const ValueId value : needed) at_hand[value] = true;
  const auto saving_of = [&](const Node& node) {
    const OpDef& def = registry.Get(node.op);
    if (def.saving) return def.saving(node.attributes, forward.values[node.inputs[0]].dtype);
    return def.rearranges ? Saving::kInputInstead : Saving::kIfNeeded;
  };
  for (auto node = forward.nodes.rbegin(); node != forward.nodes.rend(); ++node) {
    const Saving saving = saving_of(*node);
    if (saving == Saving::kAlways || saving == Saving::kNever) at_hand[node->outputs[0]] = true;
    if (saving == Saving::kIfNeeded || saving == Saving::kAlways || !may_repeat(*node)) continue;
    if (!at_hand[node->outputs[0]]) continue;
    for (const ValueId value : node->inputs) {
      if (value != kNoValue) at_hand[value] = true;
    }
  }

  for (int index = 0; index < std::ssize(forward.nodes); ++index) {
    const Node& node = forward.nodes[index];
    const OpDef& def = registry.Get(node.op);
    const bool is_cheap = def.rearranges || def.elementwise || saving_of(node) == Saving::kNever;
    if (!is_cheap || !may_repeat(node)) continue;
    const bool inputs_at_hand = std::ranges::all_of(node.inputs, [&](ValueId v) {
      if (v == kNoValue || at_hand[v] || forward.values[v].constant) return true;
      return def.rearranges && data_free[v];  // Sizes are cheap to save.
    });
    if (!inputs_at_hand) continue;
    at_hand[node.outputs[0]] = true;
    repeated_by_[node.outputs[0]] = index;
  }

  for (const ValueId value : dropped) {
    for (const int index : repeatable.Chain(value, [&](ValueId input) { return at_hand[input]; })) {
      for (const ValueId output : forward.nodes[index].outputs) repeated_by_[output] = index;
    }
  }
}

std::vector<Node> Recomputation::InsertInto(const std::vector<Node>& backward) const {
  std::vector<Node> nodes;
  std::unordered_set<int> placed;
  for (const Node& node : backward) {
    std::set<int> missing;
    for (ValueIds pending = node.inputs; !pending.empty();) {
      const ValueId value = pending.back();
      pending.pop_back();
      const int index = value == kNoValue ? -1 : repeated_by_[value];
      if (index < 0 || !placed.insert(index).second) continue;
      missing.insert(index);
      const ValueIds& inputs = forward_.nodes[index].inputs;
      pending.insert(pending.end(), inputs.begin(), inputs.end());
    }
    for (const int index : missing) nodes.push_back(forward_.nodes[index]);
    nodes.push_back(node);
  }
  return nodes;
}

}  // namespace ortt
