// What Session and Trainer share: a model, its present weights, and the choices made about them.
#pragma once

#include "api/network_program.h"
#include "ortt/session.h"

namespace ortt {

Mode ModeOf(v1::BatchNorm choice);

class ModelState {
 public:
  ModelState(const v1::Model& model, const v1::SessionOptions& options);

  const LoadedModel& model() const;
  const Environment& environment() const { return environment_; }

  // Moves the tensors that are not on the preferred device to it.
  void Settle(NamedTensors& tensors) const;

  Network MakeNetwork(Mode in_mode) const { return model().MakeNetwork(initial_, in_mode); }
  std::shared_ptr<const NetworkProgram> Compile(Network network, const Names& wrt) const;

  // Evaluation draws the same numbers each time, and leaves training's alone.
  NamedTensors Predict(const NamedTensors& inputs, const NamedTensors& with_weights) const;

  // It takes a weight under any of its names.
  void SetWeights(const NamedTensors& given);

  Names trainable;
  NamedTensors weights;
  Mode mode;
  uint64_t seed;
  uint64_t draws = 0;

 private:
  v1::Model model_;
  Environment environment_;
  int threads_;
  int64_t memory_budget_;
  NamedTensors initial_;  // For the names alone: another thread may be replacing `weights`.
  mutable LruCache<bool, NetworkProgram> predictor_{1};
};

}  // namespace ortt
