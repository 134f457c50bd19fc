#include "api/training_program.h"

#include <algorithm>
#include <set>

#include "core/autodiff/sweep.h"
#include "core/passes/normalize.h"
#include "core/runtime/support.h"
#include "core/training/network.h"
#include "training_ops/passes/make_portable.h"
#include "training_ops/passes/passes.h"

namespace ortt {
namespace {

TrainingGraphs Split(Graph graph, const ValueIds& wrt, const Environment& environment,
                     const ValueIds& dropped = {}) {
  CheckSupport(graph, *environment.registry, environment.providers, wrt, graph.outputs);
  Recognize(graph, *environment.registry, wrt);
  return SplitTraining(std::move(graph), *environment.registry, wrt, dropped);
}

TrainingGraphs Split(std::string_view onnx_model, const std::vector<std::string>& wrt,
                     const Environment& environment) {
  Graph graph = Normalize(LoadOnnx(onnx_model), *environment.registry);
  const ValueIds trainable = FindValues(graph, graph.inputs, wrt, "input");
  return Split(std::move(graph), trainable, environment);
}

// The caller owns the first `owned` outputs, and only hands the others back.
std::vector<Ownership> OwnershipOf(const Graph& graph, size_t owned) {
  std::vector ownership(graph.outputs.size(), Ownership::kPrivate);
  std::fill_n(ownership.begin(), owned, Ownership::kOwned);
  return ownership;
}

}  // namespace

TrainingProgram::TrainingProgram(std::string_view onnx_model, const std::vector<std::string>& wrt,
                                 const Environment& environment)
    : TrainingProgram(Split(onnx_model, wrt, environment), environment) {}

TrainingProgram::TrainingProgram(Graph graph, const ValueIds& wrt, const Environment& environment,
                                 const ValueIds& dropped)
    : TrainingProgram(Split(std::move(graph), wrt, environment, dropped), environment) {}

TrainingProgram::TrainingProgram(TrainingGraphs graphs, const Environment& environment)
    : graphs_(std::move(graphs)),
      forward_(graphs_.forward, OwnershipOf(graphs_.forward, graphs_.output_count),
               environment.registry, environment.providers) {
  // A model that returns something from each layer, such as its keys, has stages for each.
  BlueprintPool pool;
  for (const BackwardStage& stage : graphs_.stages) {
    backward_.emplace_back(stage.graph, OwnershipOf(stage.graph, stage.graph.outputs.size()),
                           environment.registry, environment.providers, pool);
  }
}

std::vector<int> TrainingProgram::ReadTwice(const Tensors& inputs) const {
  std::set<int> slots;
  for (const BackwardStage& stage : graphs_.stages) {
    for (const int slot : stage.saved) {
      if (slot < std::ssize(inputs) && IsFloat(inputs[slot].dtype()) && !inputs[slot].memory())
        slots.insert(slot);
    }
  }
  return {slots.begin(), slots.end()};
}

std::optional<StepForecast> TrainingProgram::Preview(const Tensors& inputs, int threads) const {
  const auto forward = forward_.Preview(inputs, std::vector<bool>(inputs.size()), threads);
  if (!forward) return std::nullopt;
  StepForecast step{inputs, forward->peak_bytes};
  step.slots.insert(step.slots.end(), forward->outputs.begin(), forward->outputs.end());
  const int64_t first_link = std::ssize(inputs) + graphs_.output_count;
  int64_t held = forward->output_bytes;
  for (size_t index = backward_.size(); index-- > 0;) {
    const BackwardStage& stage = graphs_.stages[index];
    Tensors given;
    for (const int slot : stage.results) {
      const Dims shape =
          slot < first_link ? step.slots[slot].shape() : step.slots[slot].ToIntegers();
      const DType dtype = stage.graph.values[stage.graph.inputs[given.size()]].dtype;
      given.emplace_back(Layout::RowMajor(dtype, shape), nullptr);
    }
    std::vector<bool> is_freed(given.size());
    int64_t freed = 0;
    for (const int slot : stage.saved) {
      const Tensor& saved = given.emplace_back(step.slots[slot]);
      is_freed.push_back(slot >= first_link && !saved.storage());
      freed += is_freed.back() ? saved.layout().bytes() : 0;
    }
    const auto backward = backward_[index].Preview(given, is_freed, threads);
    if (!backward) return std::nullopt;
    step.peak_bytes = std::max(step.peak_bytes, held + backward->peak_bytes);
    held += backward->output_bytes - freed;
  }
  return step;
}

Graph Differentiate(const Model& model, const std::vector<std::string>& wrt,
                    const std::optional<std::vector<std::string>>& outputs,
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
