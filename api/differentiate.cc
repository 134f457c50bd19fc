#include "api/differentiate.h"

#include "core/autodiff/sweep.h"
#include "core/passes/normalize.h"
#include "core/runtime/support.h"
#include "training_ops/passes/make_portable.h"

namespace ortt {

Graph Differentiate(const Model& model, const Names& wrt, const std::optional<Names>& outputs,
                    const Environment& environment, bool portable) {
  const Registry& registry = *environment.registry;
  Graph graph = Normalize(model, registry);
  ValueIds leaves = graph.inputs;
  for (ValueId value = 0; value < std::ssize(graph.values); ++value) {
    if (graph.values[value].constant) leaves.push_back(value);
  }
  const ValueIds trainable = FindValues(graph, leaves, wrt, "input or initializer");
  ValueIds seeded = graph.outputs;
  const auto is_discrete = [&](ValueId value) {
    return !IsFloat(graph.values[value].dtype) && graph.values[value].dtype != DType::kUnknown;
  };
  if (outputs) {
    seeded = FindValues(graph, graph.outputs, *outputs, "output");
    for (const ValueId value : seeded) {
      ORTT_CHECK(!is_discrete(value), "the output '{}' is not a float", graph.values[value].name);
    }
  }
  std::erase_if(seeded, is_discrete);
  CheckSupport(graph, registry, environment.providers, trainable, seeded);
  graph = AppendBackward(std::move(graph), registry, trainable, seeded);
  return portable ? MakePortable(graph, registry) : graph;
}

}  // namespace ortt
