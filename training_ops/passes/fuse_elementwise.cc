#include "training_ops/passes/fuse_elementwise.h"
#include "training_ops/passes/partial_saves.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/base/switches.h"

namespace ortt {
namespace {

// Two groups that only share an input are joined if they are at most this many nodes apart. Joining
// delays the first group, and so keeps its inputs alive for longer.
constexpr int kSiblingDistance = 16;

bool IsSum(const Node& node) { return node.op == "ortt::SumToShape"; }

// Nodes that run as one kernel, at the position of the last. A group closes once a node outside it
// reads one of its values. Until then nothing depends on it, so it can move later with no cycle.
struct Group {
  Dims shape;
  std::vector<Node> nodes;
  int place = 0;
  bool is_open = true;
};

class Fuser {
 public:
  Fuser(Graph& graph, const Registry& registry)
      : graph_(graph), registry_(registry), returned_(FindReturnedValues(graph, registry)) {}

  void Run() && {
    std::vector<Node> nodes = std::move(graph_.nodes);
    std::map<int, Node> others;
    for (int index = 0; index < std::ssize(nodes); ++index) {
      if (IsFusible(nodes[index])) {
        Add(std::move(nodes[index]), index);
      } else {
        for (const ValueId value : nodes[index].inputs) Close(value);
        others.emplace(index, std::move(nodes[index]));
      }
    }
    Emit(std::move(others));
  }

 private:
  bool IsFusible(const Node& node) const {
    if (IsSum(node)) return IsFloat(graph_.values[node.inputs[0]].dtype);
    return node.op != kFusedElementwise && registry_.Get(node.op).elementwise;
  }

  int GroupOf(ValueId value) const {
    const auto entry = writer_.find(value);
    return entry == writer_.end() ? -1 : entry->second.group;
  }

  void Close(ValueId value) {
    if (const int group = GroupOf(value); group >= 0) groups_[group].is_open = false;
  }

  bool CanJoin(int group, const Dims& shape) const {
    return is_enabled_ && group >= 0 && groups_[group].is_open && groups_[group].shape == shape &&
           !groups_[group].nodes.empty() && groups_[group].nodes.size() < kMostFusedNodes;
  }

  void Add(Node node, int index) {
    const Dims shape = graph_.shape(IsSum(node) ? node.inputs[0] : node.outputs[0]);
    for (const ValueId value : node.inputs) {
      const int group = GroupOf(value);
      if (group >= 0 && (!CanJoin(group, shape) || IsSum(writer_.at(value).node))) Close(value);
    }
    const int group = static_cast<int>(groups_.size());
    groups_.push_back({shape, {}, index});
    for (ValueId& value : node.inputs) value = Pull(value, group, /*may_repeat=*/true);
    Append(std::move(node), group);
  }

  // Makes `value` available to `group` as cheaply as it can, and returns what to read for it.
  ValueId Pull(ValueId value, int group, bool may_repeat) {
    const Dims shape = groups_[group].shape;
    if (graph_.shape(value) != shape || GroupOf(value) == group) return value;
    if (CanJoin(GroupOf(value), shape) && !IsSum(writer_.at(value).node)) {
      Merge(GroupOf(value), group);
      return value;
    }
    if (is_enabled_ && may_repeat && IsCheaperToRepeat(value)) {
      Node repeat = writer_.at(value).node;
      for (ValueId& input : repeat.inputs) input = Pull(input, group, /*may_repeat=*/false);
      const ValueId repeated = repeat.outputs[0] = graph_.AddValue(ValueInfo(graph_.values[value]));
      Append(std::move(repeat), group);
      return repeated;
    }
    Close(value);
    const auto reader = last_reader_.find(value);
    if (const int sibling = reader == last_reader_.end() ? -1 : GroupOf(reader->second);
        sibling != group && CanJoin(sibling, shape) &&
        groups_[group].place - groups_[sibling].place <= kSiblingDistance) {
      Merge(sibling, group);
    }
    return value;
  }

  // Whether `value` is one arithmetic step away from a single full-size tensor that is in memory
  // anyway. Reading that tensor costs no more than reading `value`, which may then not be written.
  // A returned value is written regardless, and a saved one only in the rows that kernels read.
  bool IsCheaperToRepeat(ValueId value) const {
    if (GroupOf(value) < 0 || returned_.contains(value)) return false;
    const Node& node = writer_.at(value).node;
    if (node.op != "Add" && node.op != "Sub" && node.op != "Mul" && node.op != "Neg") return false;
    int full_inputs = 0;
    for (const ValueId input : node.inputs) {
      if (GroupOf(input) == GroupOf(value)) return false;
      if (graph_.shape(input) == graph_.shape(value)) ++full_inputs;
    }
    return full_inputs <= 1;
  }

  void Append(Node node, int group) {
    for (const ValueId value : node.inputs) last_reader_[value] = node.outputs[0];
    writer_[node.outputs[0]] = {node, group};
    groups_[group].nodes.push_back(std::move(node));
  }

  // Two open groups never read each other, so their nodes can follow in either order.
  void Merge(int from, int into) {
    std::vector<Node> nodes = std::exchange(groups_[from].nodes, {});
    for (const Node& node : nodes) writer_.at(node.outputs[0]).group = into;
    std::move(groups_[into].nodes.begin(), groups_[into].nodes.end(), std::back_inserter(nodes));
    groups_[into].nodes = std::move(nodes);
  }

  // It goes backwards, since a group writes only the values that later nodes read.
  void Emit(std::map<int, Node> nodes) {
    std::map<int, Group*> groups;
    for (Group& group : groups_) groups[group.place] = &group;
    std::set<ValueId> read(graph_.outputs.begin(), graph_.outputs.end());
    graph_.nodes.clear();
    for (int index = static_cast<int>(nodes.size() + groups.size()); index-- > 0;) {
      Node node = nodes.contains(index) ? std::move(nodes[index]) : Fuse(*groups[index], read);
      if (node.op.empty()) continue;
      read.insert(node.inputs.begin(), node.inputs.end());
      graph_.nodes.push_back(std::move(node));
    }
    std::reverse(graph_.nodes.begin(), graph_.nodes.end());
  }

  Node Fuse(const Group& group, const std::set<ValueId>& read) const {
    Node fused = FusedNode(graph_, group.nodes, read);
    fused.attributes.Set("shape", group.shape);
    return fused;
  }

  struct Writer {
    Node node;
    int group = -1;
  };

  Graph& graph_;
  const Registry& registry_;
  std::set<ValueId> returned_;
  bool is_enabled_ = IsEnabled("fuse-elementwise");
  std::vector<Group> groups_;
  std::unordered_map<ValueId, Writer> writer_;
  std::unordered_map<ValueId, ValueId> last_reader_;  // That reader is named by its output.
};

}  // namespace

Node FusedNode(const Graph& graph, const std::vector<Node>& nodes, const std::set<ValueId>& read) {
  Node fused{kFusedElementwise};
  std::set<ValueId> live;
  std::vector<const Node*> members;
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    bool is_live = false;
    for (const ValueId output : node->outputs) {
      if (read.contains(output)) fused.outputs.push_back(output);
      is_live |= read.contains(output) || live.contains(output);
    }
    if (!is_live) continue;
    live.insert(node->inputs.begin(), node->inputs.end());
    members.push_back(&*node);
  }
  if (members.empty()) return {};

  // The body takes constants as inputs too, so that the planner places them like any tensor.
  Graph body;
  std::map<ValueId, ValueId> inner;
  const auto declare = [&](ValueId value) {
    const ValueInfo& info = graph.values[value];
    return inner[value] = body.AddValue({info.name, info.dtype, info.shape});
  };
  std::string steps;
  for (auto member = members.rbegin(); member != members.rend(); ++member) {
    Node node = **member;
    if (IsSum(node)) node.inputs.resize(1);
    for (ValueId& value : node.inputs) {
      if (!inner.contains(value)) {
        fused.inputs.push_back(value);
        body.inputs.push_back(declare(value));
      }
      value = inner[value];
    }
    for (ValueId& value : node.outputs) value = declare(value);
    steps += (steps.empty() ? "" : " ") + node.op.substr(node.op.rfind(':') + 1);
    body.nodes.push_back(std::move(node));
  }
  for (const ValueId value : fused.outputs) body.outputs.push_back(inner[value]);
  fused.name = Format("{}: {}", members.front()->name, steps);
  fused.attributes = {{"body", std::make_shared<const Graph>(std::move(body))}};
  return fused;
}

void FuseElementwise(Graph& graph, const Registry& registry) { Fuser(graph, registry).Run(); }

}  // namespace ortt
