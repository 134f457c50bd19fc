#include "core/autodiff/split.h"

#include <algorithm>
#include <set>

#include "core/autodiff/recompute.h"
#include "core/autodiff/stages.h"
#include "core/autodiff/sweep.h"
#include "core/graph/analysis.h"
#include "core/passes/prune.h"

namespace ortt {
namespace {

// A stage while its values are still those of the joint graph.
struct Draft {
  ValueIds results, seeds, sources, gradients;
  std::vector<Node> nodes;
};

class Splitter {
 public:
  Splitter(Graph graph, const Registry& registry)
      : registry_(registry),
        graph_(std::move(graph)),
        builder_(registry, graph_),
        forward_value_count_(static_cast<ValueId>(graph_.values.size())) {}

  TrainingGraphs Split(const ValueIds& wrt, const ValueIds& dropped) && {
    std::vector<Draft> drafts = SweepStages(wrt);
    TrainingGraphs split{.output_count = static_cast<int>(graph_.outputs.size())};
    for (const ValueId value : graph_.inputs) slots_.emplace(value, slots_.size());
    for (const ValueId value : graph_.outputs) slots_.emplace(value, slots_.size());
    for (Draft& draft : drafts) {
      split.stages.emplace_back().results = LinkSlots(draft.results, split);
      split.stages.back().sources = LinkSlots(draft.sources, split);
      HoistShapes(draft);
    }
    InsertShapeNodes();

    const std::vector<bool> data_free = FindDataFreeValues(graph_, registry_);
    ValueIds needed;
    for (const Draft& draft : drafts) {
      for (const Node& node : draft.nodes) {
        std::copy_if(node.inputs.begin(), node.inputs.end(), std::back_inserter(needed),
                     [&](ValueId value) { return IsForward(value); });
      }
    }
    const Recomputation recomputation(graph_, registry_, needed, split.output_count, dropped);
    for (size_t index = 0; index < drafts.size(); ++index) {
      Finish(drafts[index], recomputation, data_free, split.stages[index]);
    }

    split.saved.assign(graph_.outputs.begin() + split.output_count, graph_.outputs.end());
    std::erase_if(split.saved, [&](ValueId value) { return !IsForward(value); });
    Prune(graph_, registry_);
    GraphExtractor forward(graph_);
    for (const Node& node : graph_.nodes) forward.AddNode(node);
    split.forward = forward.Finish(graph_.inputs, graph_.outputs);
    return split;
  }

 private:
  bool IsForward(ValueId value) const { return value != kNoValue && value < forward_value_count_; }

  // Starts at the last stage, since a stage's seeds are the gradients that later stages produce.
  std::vector<Draft> SweepStages(const ValueIds& wrt) {
    const Activity activity(graph_, registry_, wrt, graph_.outputs);
    const std::vector<std::vector<int>> stages = FindStages(graph_, activity);
    std::set<ValueId> asked(graph_.outputs.begin(), graph_.outputs.end());
    std::vector<Draft> drafts(stages.size());
    const int64_t forward_node_count = std::ssize(graph_.nodes);
    for (size_t stage = stages.size(); stage-- > 0;) {
      Draft& draft = drafts[stage];
      Gradients seeds;
      for (const int index : stages[stage]) {
        for (const ValueId value : graph_.nodes[index].outputs) {
          if (!asked.contains(value) || !activity.IsActive(value)) continue;
          seeds[value] = DeclareGradient(builder_, value);
          draft.results.push_back(value);
          draft.seeds.push_back(seeds[value].id());
        }
      }
      for (const auto& [value, gradient] : Sweep(builder_, activity, stages[stage], seeds)) {
        asked.insert(value);
        draft.sources.push_back(value);
        draft.gradients.push_back(gradient.id());
      }
      draft.nodes = TakeBackwardNodes(forward_node_count, draft.gradients);
    }
    return drafts;
  }

  // Removes the nodes from `first` on, and returns those that `gradients` need.
  std::vector<Node> TakeBackwardNodes(int64_t first, const ValueIds& gradients) {
    Graph backward{.outputs = gradients};
    std::move(graph_.nodes.begin() + first, graph_.nodes.end(), std::back_inserter(backward.nodes));
    graph_.nodes.resize(first);
    backward.values.swap(graph_.values);
    Prune(backward, registry_);
    backward.values.swap(graph_.values);
    return std::move(backward.nodes);
  }

  // The slots of `values`, with a new link for each that is neither an input nor an output.
  std::vector<int> LinkSlots(const ValueIds& values, TrainingGraphs& split) {
    std::vector<int> slots;
    for (const ValueId value : values) {
      if (slots_.contains(value)) {
        slots.push_back(slots_[value]);
        continue;
      }
      if (!links_.contains(value)) {
        links_[value] = AddOutput(ShapeOf(value));
        split.link_types.push_back(graph_.values[value].dtype);
      }
      slots.push_back(links_[value]);
    }
    return slots;
  }

  int AddOutput(ValueId value) {
    graph_.outputs.push_back(value);
    return static_cast<int>(graph_.inputs.size() + graph_.outputs.size() - 1);
  }

  ValueId ShapeOf(ValueId value) {
    const auto [entry, is_new] = shapes_.try_emplace(value);
    if (is_new) {
      entry->second = graph_.AddValue({graph_.values[value].name + "_shape", DType::kInt64});
    }
    return entry->second;
  }

  // Moves backward's Shape nodes into forward, so that no tensor is saved only for its shape.
  void HoistShapes(Draft& draft) {
    for (Node& node : draft.nodes) {
      if (node.op != registry_.glue().shape || !IsForward(node.inputs[0])) continue;
      if (!node.attributes.entries().empty()) Fail("a gradient rule must take a shape whole");
      node.op = registry_.glue().identity;
      node.inputs[0] = ShapeOf(node.inputs[0]);
    }
  }

  // Each shape is taken as soon as its value exists, so that it keeps no tensor alive.
  void InsertShapeNodes() {
    std::vector<Node> nodes;
    const auto take_shape = [&](ValueId value) {
      const auto shape = shapes_.find(value);
      if (shape == shapes_.end()) return;
      nodes.push_back({registry_.glue().shape,
                       {value},
                       {shape->second},
                       {},
                       graph_.values[shape->second].name});
    };
    const std::vector<int> producers = graph_.Producers();
    for (const auto& [value, shape] : shapes_) {
      if (producers[value] < 0) take_shape(value);
    }
    for (const Node& node : graph_.nodes) {
      nodes.push_back(node);
      for (const ValueId value : node.outputs) take_shape(value);
    }
    graph_.nodes = std::move(nodes);
  }

  void Finish(const Draft& draft, const Recomputation& recomputation,
              const std::vector<bool>& data_free, BackwardStage& stage) {
    GraphExtractor backward(graph_);
    for (Node& node : recomputation.InsertInto(draft.nodes)) backward.AddNode(std::move(node));
    ValueIds inputs = draft.seeds;
    stage.graph = backward.Finish(inputs, draft.gradients);
    for (size_t index = draft.seeds.size(); index < inputs.size(); ++index) {
      const ValueId value = inputs[index];
      if (!slots_.contains(value)) slots_[value] = AddOutput(value);
      stage.saved.push_back(slots_[value]);
      stage.graph.values[stage.graph.inputs[index]].holds_sizes = data_free[value];
    }
  }

  const Registry& registry_;
  Graph graph_;
  Expander builder_;
  ValueId forward_value_count_;
  std::map<ValueId, int> slots_;
  std::map<ValueId, int> links_;
  std::map<ValueId, ValueId> shapes_;
};

}  // namespace

TrainingGraphs SplitTraining(Graph graph, const Registry& registry, const ValueIds& wrt,
                             const ValueIds& dropped) {
  return Splitter(std::move(graph), registry).Split(wrt, dropped);
}

Graph JoinWithForward(const TrainingGraphs& graphs, size_t stage, const Registry& registry) {
  const BackwardStage& backward = graphs.stages.at(stage);
  Graph joint = graphs.forward;
  ValueIds slots = joint.inputs;
  slots.insert(slots.end(), joint.outputs.begin(), joint.outputs.end());

  ValueIds mapped;
  for (const ValueInfo& info : backward.graph.values) mapped.push_back(joint.AddValue(info));
  const size_t seeds = backward.results.size();
  for (size_t i = 0; i < backward.graph.inputs.size(); ++i) {
    ValueId& value = mapped[backward.graph.inputs[i]];
    if (i < seeds) {
      joint.inputs.push_back(value);
    } else {
      value = slots[backward.saved[i - seeds]];
    }
  }
  for (Node node : backward.graph.nodes) {
    for (ValueId& value : node.inputs) value = value == kNoValue ? value : mapped[value];
    for (ValueId& value : node.outputs) value = mapped[value];
    joint.nodes.push_back(std::move(node));
  }
  joint.outputs.clear();
  for (const ValueId value : backward.graph.outputs) {
    joint.outputs.push_back(joint.AddValue({.dtype = backward.graph.values[value].dtype}));
    joint.nodes.push_back(
        {registry.glue().identity, {mapped[value]}, {joint.outputs.back()}, {}, "gradient"});
  }
  // Drop the run-time checks (the non-dynamic nodes with effects), since forward has made them.
  std::erase_if(joint.nodes, [&](const Node& node) {
    return registry.Get(node.op).has_effects && !registry.Get(node.op).dynamic;
  });
  Prune(joint, registry);
  return joint;
}

}  // namespace ortt
