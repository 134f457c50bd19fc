#include "api/training_step.h"

#include <algorithm>
#include <set>

#include "core/graph/analysis.h"
#include "core/passes/normalize.h"
#include "core/runtime/support.h"
#include "training_ops/passes/autocast.h"
#include "training_ops/passes/partial_saves.h"
#include "training_ops/passes/passes.h"

namespace ortt {
namespace {

std::shared_ptr<Program> MakeAdder(DType dtype, const Environment& environment) {
  Graph graph;
  Builder builder(*environment.registry, graph);
  graph.inputs = {graph.AddValue({"total", dtype}), graph.AddValue({"term", dtype})};
  graph.outputs = {Op("Add", {builder.Get(0), builder.Get(1)}).id()};
  return std::make_shared<Program>(graph, std::vector{Ownership::kOwned}, environment.toolchain());
}

// The positions of the inputs whose contents planning reads, in any of the graphs.
std::set<int> FindSizeInputs(const TrainingGraphs& graphs, const Registry& registry) {
  std::set<int> positions;
  const std::vector<bool> in_forward = FindSizeValues(graphs.forward, registry);
  for (int index = 0; index < std::ssize(graphs.forward.inputs); ++index) {
    if (in_forward[graphs.forward.inputs[index]]) positions.insert(index);
  }
  for (const BackwardStage& stage : graphs.stages) {
    const std::vector<bool> is_size = FindSizeValues(stage.graph, registry);
    for (size_t at = stage.results.size(); const auto [kind, index] : stage.saved) {
      if (is_size[stage.graph.inputs[at++]] && kind == Slot::kInput) positions.insert(index);
    }
  }
  return positions;
}

}  // namespace

TrainingStep::TrainingStep(Graph graph, std::vector<int> wrt, Environment environment,
                           int64_t memory_budget, std::set<Slot> unordered)
    : wrt_(std::move(wrt)), environment_(std::move(environment)), unordered_(std::move(unordered)) {
  CheckSupport(graph, *environment_.registry, environment_.providers, TrainedValues(graph),
               graph.outputs);
  Recognize(graph, *environment_.registry, TrainedValues(graph));
  if (environment_.autocasts) Autocast(graph, *environment_.registry);
  SetBudget(graph, memory_budget);
  Compile(std::move(graph), {});
}

TrainingStep::TrainingStep(const TrainingStep& plain, Graph graph, const ValueIds& dropped)
    : wrt_(plain.wrt_), environment_(plain.environment_), unordered_(plain.unordered_) {
  Compile(std::move(graph), dropped);
}

std::shared_ptr<TrainingStep> TrainingStep::Load(std::string_view onnx_model, const Names& wrt,
                                                 const Environment& environment,
                                                 int64_t memory_budget, std::set<Slot> unordered) {
  Graph graph = Normalize(LoadOnnx(onnx_model), *environment.registry);
  std::vector<int> positions = FindPositions(graph, graph.inputs, wrt, "input");
  return std::make_shared<TrainingStep>(std::move(graph), std::move(positions), environment,
                                        memory_budget, std::move(unordered));
}

ValueIds TrainingStep::TrainedValues(const Graph& graph) const {
  ValueIds values;
  for (const int position : wrt_) values.push_back(graph.inputs.at(position));
  return values;
}

Ownership TrainingStep::OwnershipOf(Slot slot) const {
  return unordered_.contains(slot) ? Ownership::kDense : Ownership::kOwned;
}

void TrainingStep::Compile(Graph graph, const ValueIds& dropped) {
  const ValueIds trained = TrainedValues(graph);
  const bool is_foreign = environment_.memory() && !environment_.callers_device;
  graphs_ = SplitTraining(std::move(graph), *environment_.registry, trained, dropped, is_foreign);
  // The caller owns the model's outputs, and only hands the others back.
  std::vector<Ownership> ownership;
  for (const bool is_partial : FindPartialSaves(graphs_, *environment_.registry))
    ownership.push_back(is_partial ? Ownership::kPartial : Ownership::kPrivate);
  for (int index = 0; index < graphs_.output_count; ++index)
    ownership[index] = OwnershipOf({Slot::kOutput, index});
  forward_.emplace(graphs_.forward, ownership, environment_.toolchain());
  // A model that returns something from each layer, such as its keys, has equal stages for the
  // layers. The pool lets those share their plans.
  BlueprintPool pool;
  for (const BackwardStage& stage : graphs_.stages) {
    ownership.clear();
    for (const Slot source : stage.sources) ownership.push_back(OwnershipOf(source));
    backward_.emplace_back(stage.graph, ownership, environment_.toolchain(), pool);
  }
  if (environment_.memory()) size_inputs_ = FindSizeInputs(graphs_, *environment_.registry);
}

TrainingStep::Pass TrainingStep::MakePass(Tensors inputs, Tensors results) const {
  Pass pass{this, {std::move(inputs)}};
  for (int kind = 0; kind < Slot::kKinds; ++kind) {
    for (const int position : graphs_.positions[kind])
      pass.tensors[kind].push_back(std::move(results[position]));
  }
  // The forward graph gives the shape of each link.
  Tensors& links = pass.tensors[Slot::kLink];
  for (size_t index = 0; index < links.size(); ++index) {
    links[index] = {Layout::RowMajor(graphs_.link_types[index], links[index].ToIntegers()),
                    nullptr};
  }
  return pass;
}

std::vector<int> TrainingStep::InputsWorthMoving(const Tensors& inputs) const {
  if (!environment_.memory()) return {};
  std::set<int> positions;
  for (const BackwardStage& stage : stages()) {
    for (const auto [kind, index] : stage.saved) {
      if (kind == Slot::kInput && !size_inputs_.contains(index) && !inputs[index].memory())
        positions.insert(index);
    }
  }
  return {positions.begin(), positions.end()};
}

TrainingStep::Pass TrainingStep::Forward(Tensors inputs, const RunOptions& options) const {
  Tensors results = forward_->Run(inputs, options);
  return MakePass(std::move(inputs), std::move(results));
}

Tensors TrainingStep::Backward(Pass pass, Tensors output_gradients, const RunOptions& options) {
  const TrainingStep& step = *pass.step;
  Pass gradients;
  gradients.tensors[Slot::kInput].resize(pass.inputs().size());
  gradients.tensors[Slot::kLink].resize(pass.tensors[Slot::kLink].size());
  gradients.tensors[Slot::kOutput] = std::move(output_gradients);

  // Each stage takes its own references, so that a tensor dies with the last stage that reads it.
  std::vector<Tensors> saved;
  for (const BackwardStage& stage : step.stages()) {
    Tensors& own = saved.emplace_back();
    for (const Slot slot : stage.saved) own.push_back(pass[slot]);
  }
  pass = {};

  for (size_t number = step.stages().size(); number-- > 0;) {
    const BackwardStage& stage = step.stages()[number];
    Tensors given;
    for (const Slot slot : stage.results) given.push_back(std::exchange(gradients[slot], {}));
    if (std::ranges::count(given, Tensor()) == std::ssize(given)) continue;
    Tensors terms = step.RunStage(number, std::move(given), std::move(saved[number]), options);
    for (size_t index = 0; index < terms.size(); ++index)
      step.Accumulate(gradients[stage.sources[index]], std::move(terms[index]), options);
  }

  Tensors wanted;
  for (const int position : step.wrt_) wanted.push_back(gradients.inputs()[position]);
  return wanted;
}

Tensors TrainingStep::RunStage(size_t stage, Tensors gradients, Tensors saved,
                               const RunOptions& options) const {
  std::ranges::move(saved, std::back_inserter(gradients));
  return backward_.at(stage).Run(std::move(gradients), options);
}

void TrainingStep::Accumulate(Tensor& total, Tensor term, const RunOptions& options) const {
  if (!total) {
    total = std::move(term);
  } else if (term) {
    const auto adder =
        adders_.GetOrMake(total.dtype(), [&] { return MakeAdder(total.dtype(), environment_); });
    total = adder->Run({total, term}, options)[0];
  }
}

std::optional<TrainingStep::Estimate> TrainingStep::Preview(const Tensors& inputs,
                                                            int threads) const {
  const auto forward = forward_->Preview(inputs, std::vector<bool>(inputs.size()), threads);
  if (!forward) return std::nullopt;
  Estimate estimate{MakePass(inputs, forward->outputs), forward->peak_bytes};
  int64_t held = forward->output_bytes;
  for (size_t number = stages().size(); number-- > 0;) {
    const BackwardStage& stage = stages()[number];
    Tensors given;
    for (const Slot slot : stage.results) {
      const Tensor& result = estimate.pass[slot];
      given.emplace_back(Layout::RowMajor(result.dtype(), result.shape()), nullptr);
    }
    std::vector<bool> is_freed(given.size());
    int64_t freed = 0;
    for (const Slot slot : stage.saved) {
      const Tensor& saved = given.emplace_back(estimate.pass[slot]);
      const bool is_callers = slot.kind == Slot::kInput || slot.kind == Slot::kOutput;
      is_freed.push_back(!is_callers && !saved.storage());
      freed += is_freed.back() ? saved.layout().bytes() : 0;
    }
    const auto backward = backward_[number].Preview(given, is_freed, threads);
    if (!backward) return std::nullopt;
    estimate.peak_bytes = std::max(estimate.peak_bytes, held + backward->peak_bytes);
    held += backward->output_bytes - freed;
  }
  return estimate;
}

std::map<std::string, int> TrainingStep::nodes_by_provider() const {
  std::map<std::string, int> counts = forward_->nodes_by_provider();
  for (const Program& stage : backward_) {
    for (const auto& [name, count] : stage.nodes_by_provider()) counts[name] += count;
  }
  return counts;
}

Placement TrainingStep::placement() const {
  Placement all = forward_->placement();
  for (const Program& stage : backward_) all += stage.placement();
  return all;
}

}  // namespace ortt
