// Differentiates a graph into a forward graph and backward graphs that run at different times.
#pragma once

#include <array>
#include <vector>

#include "core/graph/registry.h"

namespace ortt {

// Identifies one tensor of a forward run.
struct Slot {
  enum Kind {
    kInput,
    kOutput,
    kLink,     // A value whose gradient goes from one stage to another. Only its layout is kept.
    kSaved,    // An intermediate tensor that backward reads.
    kContext,  // What a host node keeps for its backward.
    kHidden,   // Saved sizes, and tensors saved on a device that the caller cannot use.
  };
  static constexpr int kKinds = kHidden + 1;

  auto operator<=>(const Slot&) const = default;

  Kind kind;
  int index;  // Among the slots of its kind.
};

// One part of backward. It turns the gradients of `results` into the gradients of `sources`.
struct BackwardStage {
  // Inputs: the gradient of each of `results`, then each of `saved`.
  // Outputs: the gradient of each of `sources`.
  Graph graph;
  std::vector<Slot> results, sources, saved;
};

struct TrainingGraphs {
  // The value of `forward` that fills a slot.
  ValueId ValueOf(Slot slot) const {
    const auto [kind, index] = slot;
    return kind == Slot::kInput ? forward.inputs[index] : forward.outputs[positions[kind][index]];
  }

  // Outputs: the model's; then the links; then the intermediates that backward needs.
  // A link stands for a value whose gradient one stage passes to another, and holds its shape.
  Graph forward;
  int output_count = 0;
  // For each slot that is not an input, its position among the outputs of `forward`.
  std::array<std::vector<int>, Slot::kKinds> positions;
  std::vector<DType> link_types;
  ValueIds saved;                     // The intermediates, as values of the graph that was split.
  std::vector<BackwardStage> stages;  // In forward order, so backward runs them from the last.
};

// `graph` is normalised, and `wrt` are among its inputs.
// Backward computes the values in `dropped` again, instead of having them saved. With
// `hides_saved`, the intermediates that would have kSaved slots have kHidden ones.
TrainingGraphs SplitTraining(Graph graph, const Registry& registry, const ValueIds& wrt,
                             const ValueIds& dropped = {}, bool hides_saved = false);

// One backward stage as a graph over the model's inputs and then the stage's incoming gradients. It
// recomputes the forward values that it needs, so it can be differentiated in turn.
Graph JoinWithForward(const TrainingGraphs& graphs, size_t stage, const Registry& registry);

}  // namespace ortt
