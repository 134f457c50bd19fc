// Updates weights in place from their gradients, with a graph of optimizer operators.
#pragma once

#include <variant>

#include "api/environment.h"
#include "core/runtime/program.h"
#include "core/training/weights.h"
#include "ortt/trainer.h"

namespace ortt {

struct UpdateRule {
  std::variant<v1::AdamW, v1::Sgd> method;
  std::string decay = "before";  // As on ortt::AdamW.
  bool corrects_bias = true;
  double gradient_scale = 1;
  double max_gradient_norm = 0;

  // Throws for a setting that is out of range.
  void Check() const;

  // What it remembers about each weight.
  Names Moments() const;
};

class Optimizer {
 public:
  // For each of the rule's moments, a tensor for each weight.
  using State = std::vector<NamedTensors>;

  Optimizer(const UpdateRule& rule, Names trainable, const NamedTensors& weights,
            const Environment& environment);

  State InitialState(const NamedTensors& weights) const;

  // It writes over the memory of `weights` and `state`, which nothing else may hold. A weight with
  // no gradient stays as it is. `step` counts from 1.
  void Update(NamedTensors& weights, State& state, const NamedTensors& gradients,
              double learning_rate, int64_t step, const RunOptions& options) const;

 private:
  Names trainable_;
  size_t moment_count_;
  Program update_;
};

// Adds up the gradients of several batches.
class Accumulator {
 public:
  Accumulator(Names trainable, const NamedTensors& weights, const Environment& environment);

  // It writes over the memory of `totals`, and takes over a gradient that has no total yet.
  void Add(NamedTensors& totals, NamedTensors gradients, const RunOptions& options) const;

 private:
  Names trainable_;
  Program add_;
};

}  // namespace ortt
