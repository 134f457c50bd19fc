// Runs a network forwards and backwards on tensors that are given by name.
#pragma once

#include "api/budgeted_program.h"
#include "api/loaded_model.h"

namespace ortt {

// It keeps nothing between calls, so threads may share it.
class NetworkProgram {
 public:
  struct Pass {
    BudgetedProgram::Form form;
    Tensors slots;  // The run's inputs and outputs.
  };

  // `wrt` names weights and inputs. With 0 threads it takes the default.
  NetworkProgram(Network network, const Names& wrt, const Environment& environment,
                 const HostFunctions& functions, int threads, int64_t memory_budget = 0);

  const Network& network() const { return network_; }
  const TrainingProgram& program() const { return *program_.plain(); }
  const RunOptions& options() const { return options_; }

  // Checks `data` against what the model declares, and converts its types.
  Pass Forward(const NamedTensors& data, const NamedTensors& weights, int64_t seed) const;

  NamedTensors Inputs(const Pass& pass) const;
  NamedTensors Outputs(const Pass& pass) const;
  NamedTensors Updates(const Pass& pass) const;  // The new contents of the weights that it changes.

  // Leaves out each gradient that does not exist. A saved tensor that only `pass` holds is freed at
  // its last use.
  NamedTensors Backward(Pass pass, const NamedTensors& output_gradients) const;

 private:
  size_t first_output() const { return program().graphs().forward.inputs.size(); }

  Network network_;  // Without its nodes.
  std::unique_ptr<Interpreter> interpreter_;
  BudgetedProgram program_;
  RunOptions options_;
  Environment environment_;
  mutable LruCache<DType, Program> sums_{4};
};

// A different seed for each of a run's forward passes.
int64_t SeedOf(uint64_t seed, uint64_t draw);

// `gradients`, with zeros for the other names in `wrt`.
NamedTensors WithZeros(NamedTensors gradients, const Names& wrt, const NamedTensors& primals);

}  // namespace ortt
