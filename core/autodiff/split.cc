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
  Splitter(Graph graph, const Registry& registry, bool hides_saved)
      : registry_(registry),
        hides_saved_(hides_saved),
        graph_(std::move(graph)),
        builder_(registry, graph_),
        forward_value_count_(static_cast<ValueId>(graph_.values.size())) {
    // Expansions and rewrites leave values unnamed, and a saved one needs one name in both graphs.
    for (const Node& node : graph_.nodes) {
      for (const ValueId value : node.outputs) {
        std::string& name = graph_.values[value].name;
        if (name.empty()) name = Format("{}/{}", node.name, value);
      }
    }
  }

  TrainingGraphs Split(const ValueIds& wrt, const ValueIds& dropped) && {
    std::vector<Draft> drafts = SweepStages(wrt);
    split_.output_count = static_cast<int>(graph_.outputs.size());
    for (int index = 0; index < std::ssize(graph_.inputs); ++index)
      slots_.emplace(graph_.inputs[index], Slot{Slot::kInput, index});
    for (const ValueId value : std::exchange(graph_.outputs, {}))
      slots_.emplace(value, AddOutput(Slot::kOutput, value));
    for (Draft& draft : drafts) {
      split_.stages.emplace_back().results = LinkSlots(draft.results);
      split_.stages.back().sources = LinkSlots(draft.sources);
      HoistShapes(draft);
    }
    InsertShapeNodes();

    const std::vector<bool> data_free = FindDataFreeValues(graph_, registry_);
    ValueIds needed;
    for (const Draft& draft : drafts) {
      for (const Node& node : draft.nodes) {
        std::ranges::copy_if(node.inputs, std::back_inserter(needed),
                             [&](ValueId value) { return IsForward(value); });
      }
    }
    const Recomputation recomputation(graph_, registry_, needed, split_.output_count, dropped);
    for (size_t index = 0; index < drafts.size(); ++index) {
      Finish(drafts[index], recomputation, data_free, split_.stages[index]);
    }

    split_.saved.assign(graph_.outputs.begin() + split_.output_count, graph_.outputs.end());
    std::erase_if(split_.saved, [&](ValueId value) { return !IsForward(value); });
    Prune(graph_, registry_);
    GraphExtractor forward(graph_);
    for (const Node& node : graph_.nodes) forward.AddNode(node);
    split_.forward = forward.Finish(graph_.inputs, graph_.outputs);
    return std::move(split_);
  }

 private:
  bool IsForward(ValueId value) const { return value != kNoValue && value < forward_value_count_; }

  // Starts at the last stage, since a stage's seeds are the gradients that later stages produce.
  std::vector<Draft> SweepStages(const ValueIds& wrt) {
    const Activity activity(graph_, registry_, wrt, graph_.outputs);
    const std::vector<Dims> stages = FindStages(graph_, activity);
    std::set<ValueId> asked(graph_.outputs.begin(), graph_.outputs.end());
    std::vector<Draft> drafts(stages.size());
    const int64_t forward_node_count = std::ssize(graph_.nodes);
    for (size_t stage = stages.size(); stage-- > 0;) {
      Draft& draft = drafts[stage];
      Gradients seeds;
      for (const int64_t index : stages[stage]) {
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
  std::vector<Slot> LinkSlots(const ValueIds& values) {
    std::vector<Slot> slots;
    for (const ValueId value : values) {
      if (slots_.contains(value)) {
        slots.push_back(slots_[value]);
        continue;
      }
      if (!links_.contains(value)) {
        links_[value] = AddOutput(Slot::kLink, ShapeOf(value));
        split_.link_types.push_back(graph_.values[value].dtype);
      }
      slots.push_back(links_[value]);
    }
    return slots;
  }

  Slot AddOutput(Slot::Kind kind, ValueId value) {
    split_.positions[kind].push_back(static_cast<int>(graph_.outputs.size()));
    graph_.outputs.push_back(value);
    return {kind, static_cast<int>(split_.positions[kind].size() - 1)};
  }

  Slot::Kind KindOfSaved(ValueId value, bool holds_sizes) const {
    if (graph_.values[value].dtype == DType::kOpaque) return Slot::kContext;
    return holds_sizes || hides_saved_ ? Slot::kHidden : Slot::kSaved;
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
      if (!slots_.contains(value))
        slots_[value] = AddOutput(KindOfSaved(value, data_free[value]), value);
      stage.saved.push_back(slots_[value]);
      stage.graph.values[stage.graph.inputs[index]].holds_sizes = data_free[value];
    }
  }

  const Registry& registry_;
  bool hides_saved_;
  Graph graph_;
  Expander builder_;
  ValueId forward_value_count_;
  TrainingGraphs split_;
  std::map<ValueId, Slot> slots_, links_;
  std::map<ValueId, ValueId> shapes_;
};

}  // namespace

TrainingGraphs SplitTraining(Graph graph, const Registry& registry, const ValueIds& wrt,
                             const ValueIds& dropped, bool hides_saved) {
  return Splitter(std::move(graph), registry, hides_saved).Split(wrt, dropped);
}

Graph JoinWithForward(const TrainingGraphs& graphs, size_t stage, const Registry& registry) {
  const BackwardStage& backward = graphs.stages.at(stage);
  Graph joint = graphs.forward;
  ValueIds arguments;
  for (const ValueId seed : std::span(backward.graph.inputs).first(backward.results.size())) {
    arguments.push_back(joint.AddValue(backward.graph.values[seed]));
    joint.inputs.push_back(arguments.back());
  }
  for (const Slot slot : backward.saved) arguments.push_back(graphs.ValueOf(slot));
  joint.outputs.clear();
  for (const ValueId gradient : joint.Inline(backward.graph, arguments)) {
    joint.outputs.push_back(joint.AddValue({.dtype = joint.values[gradient].dtype}));
    joint.nodes.push_back(
        {registry.glue().identity, {gradient}, {joint.outputs.back()}, {}, "gradient"});
  }
  // Drop the run-time checks (the non-dynamic nodes with effects), since forward has made them.
  std::erase_if(joint.nodes, [&](const Node& node) {
    return registry.Get(node.op).has_effects && !registry.Get(node.op).dynamic;
  });
  Prune(joint, registry);
  return joint;
}

}  // namespace ortt
