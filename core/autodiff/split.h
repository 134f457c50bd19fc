// Differentiates a graph into a forward graph and backward graphs that run at different times.
#pragma once

#include <vector>

#include "core/graph/registry.h"

namespace ortt {

// A "slot" is an index into the forward graph's inputs followed by its outputs.
struct BackwardStage {
  // Inputs: the gradient of each of `results`, then each of `saved`.
  // Outputs: the gradient of each of `sources`.
  Graph graph;
  std::vector<int> results;
  std::vector<int> sources;
  std::vector<int> saved;
};

struct TrainingGraphs {
  // Outputs: the model's; then the links; then the intermediates that backward needs.
  // A link stands for a value whose gradient one stage passes to another, and holds its shape.
  Graph forward;
  int output_count = 0;
  std::vector<DType> link_types;
  ValueIds saved;                     // The intermediates, as values of the graph that was split.
  std::vector<BackwardStage> stages;  // In forward order, so backward runs them from the last.
};

// `graph` is normalised, and `wrt` are among its inputs.
// Backward computes the values in `dropped` again, instead of having them saved.
TrainingGraphs SplitTraining(Graph graph, const Registry& registry, const ValueIds& wrt,
                             const ValueIds& dropped = {});

// One backward stage as a graph over the model's inputs and then the stage's incoming gradients. It
// recomputes the forward values that it needs, so it can be differentiated in turn.
Graph JoinWithForward(const TrainingGraphs& graphs, size_t stage, const Registry& registry);

}  // namespace ortt
