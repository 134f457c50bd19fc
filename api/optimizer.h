// Updates weights in place from their gradients, with a graph of optimizer operators.
#pragma once

#include <variant>

#include "api/environment.h"
#include "core/runtime/program.h"
#include "models/names.h"
#include "ortt/trainer.h"

namespace ortt {

struct UpdateRule {
  std::variant<v1::AdamW, v1::Sgd> method;
  std::string decay = "before";  // The attribute of ortt::AdamW that has this name.
  bool corrects_bias = true;
  double gradient_scale = 1;
  double max_gradient_norm = 0;
  bool widens_moments = false;  // For AdamW: those of a half weight are float32.

  // Throws for a setting that is out of range.
  void Check() const;

  // The names of the tensors that the optimizer keeps for each weight.
  Names Moments() const;
};

// Each list of tensors here has one entry for each weight, in the order given at construction.
class Optimizer {
 public:
  // One list for each of the rule's moments.
  using State = std::vector<Tensors>;

  // Only the types of `weights` are read, and `names` appear only in messages.
  Optimizer(const UpdateRule& rule, const Names& names, const Tensors& weights,
            const Environment& environment);

  State InitialState(const Tensors& weights) const;

  // It writes over the memory of `weights` and `state` where it can, and replaces the tensors where
  // it cannot. A weight whose gradient is absent stays as it is. `step` counts from 1.
  void Update(Tensors& weights, State& state, const Tensors& gradients, double learning_rate,
              int64_t step, const RunOptions& options) const;

 private:
  size_t moment_count_;
  Program update_;
};

// Adds up the gradients of several batches. Its lists and arguments are as for Optimizer.
class Accumulator {
 public:
  Accumulator(const Names& names, const Tensors& weights, const Environment& environment);

  // It writes over the memory of `totals`. Where a total is absent, the gradient takes its place.
  void Add(Tensors& totals, Tensors gradients, const RunOptions& options) const;

 private:
  Program add_;
};

// Zeros of the same types and shapes as `tensors`.
Tensors ZerosLikeEach(const Tensors& tensors);

}  // namespace ortt
