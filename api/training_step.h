// The forward and backward passes of one graph. Every way of running a model goes through this.
#pragma once

#include <array>
#include <set>

#include "api/environment.h"
#include "core/autodiff/split.h"
#include "core/base/lru_cache.h"
#include "core/runtime/program.h"
#include "models/names.h"

namespace ortt {

// A step keeps nothing between runs, so threads may share it and many passes may be pending.
class TrainingStep {
 public:
  // The tensors of one forward run. It must not outlive the step.
  struct Pass {
    Tensor& operator[](Slot slot) { return tensors[slot.kind][slot.index]; }
    const Tensor& operator[](Slot slot) const { return tensors[slot.kind][slot.index]; }
    const Tensors& inputs() const { return tensors[Slot::kInput]; }
    const Tensors& outputs() const { return tensors[Slot::kOutput]; }

    const TrainingStep* step = nullptr;
    std::array<Tensors, Slot::kKinds> tensors;
  };

  // The memory that forward and backward would take together.
  struct Estimate {
    Pass pass;               // Only the tensors that follow from shapes alone have contents.
    int64_t peak_bytes = 0;  // Beyond the inputs, and including the gradients.
  };

  // `graph` is normalised, and `wrt` holds the positions of the inputs that need gradients. Without
  // any, there is only a forward pass. `memory_budget` bounds Estimate::peak_bytes, unless it is 0.
  // Outputs and gradients are row-major. For the inputs and outputs in `unordered`, which the
  // caller holds in another order, they come in whichever order the kernels gave them.
  TrainingStep(Graph graph, std::vector<int> wrt, Environment environment,
               int64_t memory_budget = 0, std::set<Slot> unordered = {});

  // The same for a serialized model, whose inputs `wrt` names.
  static std::shared_ptr<TrainingStep> Load(std::string_view onnx_model, const Names& wrt,
                                            const Environment& environment,
                                            int64_t memory_budget = 0,
                                            std::set<Slot> unordered = {});

  // A variant of this step that recomputes saved tensors, so as to meet the budget on such inputs.
  // Null if this step meets it. Throws if no variant does. Variants live as long as the step.
  std::shared_ptr<const TrainingStep> VariantFor(const Tensors& inputs, int threads) const;

  // The smallest budget that some variant would meet. The step must have been given a budget.
  int64_t LeastBudgetFor(const Tensors& inputs, int threads) const;

  // The positions of the inputs that are on the host, that backward reads too, and that decide no
  // shape. Moving them to the device before forward saves each pass from making a copy of its own.
  std::vector<int> InputsWorthMoving(const Tensors& inputs) const;

  Pass Forward(Tensors inputs, const RunOptions& options) const;

  // Takes a gradient, which may be absent, for each output, and runs every stage that one reaches.
  // Returns a gradient for each of `wrt`, absent if none arrives there. A saved tensor that only
  // `pass` holds is freed at its last use.
  static Tensors Backward(Pass pass, Tensors output_gradients, const RunOptions& options);

  // Runs one stage, for a caller whose own autograd engine orders them and sums their gradients.
  Tensors RunStage(size_t stage, Tensors gradients, Tensors saved, const RunOptions& options) const;

  // Plans both passes without running them. Nothing if a shape depends on data or on a host node.
  std::optional<Estimate> Preview(const Tensors& inputs, int threads) const;

  // In forward order: a stage's sources are inputs, or results of the stages before it.
  const std::vector<BackwardStage>& stages() const { return graphs_.stages; }
  const std::vector<int>& wrt() const { return wrt_; }
  const Environment& environment() const { return environment_; }

  // For reports. The last two cover the forward program and all the stages.
  const TrainingGraphs& graphs() const { return graphs_; }
  std::map<std::string, int> nodes_by_provider() const;
  Placement placement() const;

 private:
  class Budget;

  // A variant of `plain` whose backward recomputes the values in `dropped`.
  TrainingStep(const TrainingStep& plain, Graph graph, const ValueIds& dropped);

  ValueIds TrainedValues(const Graph& graph) const;
  Ownership OwnershipOf(Slot slot) const;
  void SetBudget(const Graph& graph, int64_t bytes);
  void Compile(Graph graph, const ValueIds& dropped);
  Pass MakePass(Tensors inputs, Tensors results) const;
  void Accumulate(Tensor& total, Tensor term, const RunOptions& options) const;

  std::vector<int> wrt_;
  Environment environment_;
  std::set<Slot> unordered_;
  TrainingGraphs graphs_;
  std::set<int> size_inputs_;  // Found only where there is a device.
  std::optional<Program> forward_;
  std::vector<Program> backward_;  // For each stage.
  std::shared_ptr<Budget> budget_;
  mutable LruCache<DType, Program> adders_{4};
};

}  // namespace ortt
