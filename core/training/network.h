// A model made ready to train: its weights are inputs, and what it does to them are outputs.
#pragma once

#include <span>

#include "core/graph/registry.h"
#include "core/training/weights.h"

namespace ortt {

struct Network {
  // Normalised. Inputs: the data, then `weights`. Outputs: the model's, then the new contents of
  // each of `updates`.
  Graph graph;
  Names weights;
  Names updates;

  std::span<const ValueId> data() const {
    return std::span(graph.inputs).first(graph.inputs.size() - weights.size());
  }
  std::span<const ValueId> outputs() const {
    return std::span(graph.outputs).first(graph.outputs.size() - updates.size());
  }
};

enum class Mode {
  kEvaluation,        // No dropout, and running batch-norm statistics.
  kAsExported,        // Each node does what the file says.
  kFrozenStatistics,  // The same, but batch norm uses its running statistics.
  kLiveStatistics,    // The same, but batch norm uses the batch's, and updates the running ones.
};

// `weights` name initializers or inputs; the model need not have them all. The model's last outputs
// are the new contents of `updates`.
Network MakeNetwork(Model model, const Names& weights, Names updates, Mode mode,
                    const Registry& registry);

// Derives what each ortt::Seed node would draw from one new, last input, so that runs repeat.
void BindSeeds(Graph& graph, const Registry& registry);

// The names of `values`.
Names NamesOf(const Graph& graph, std::span<const ValueId> values);

// The one of `among` that has this name. `what` says what it should be, as in "output".
ValueId FindValue(const Graph& graph, std::span<const ValueId> among, const std::string& name,
                  std::string_view what);
ValueIds FindValues(const Graph& graph, std::span<const ValueId> among, const Names& names,
                    std::string_view what);

// "[batch, 3, ?]"
std::string ToString(const std::vector<DeclaredSize>& shape);

// "'a', 'b', 'c'", cut short if there are many.
std::string Listed(const Names& names, size_t most = 8);

}  // namespace ortt
