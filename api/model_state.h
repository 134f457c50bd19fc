// What Session and Trainer share: a model, its present weights, and the session's options.
#pragma once

#include <mutex>

#include "api/losses.h"
#include "api/network_program.h"
#include "api/own_providers.h"
#include "ortt/trainer.h"

namespace ortt {

Mode ModeOf(v1::BatchNorm choice);

class ModelState {
 public:
  ModelState(const v1::Model& model, const v1::SessionOptions& options,
             v1::Precision precision = v1::Precision::kFloat32);
  // The weights also include those of a loss model that the options train.
  ModelState(const v1::Model& model, const v1::TrainerOptions& options);

  const v1::Model& source() const { return model_; }
  const LoadedModel& model() const;
  // Without the user's providers, which run only the model and its loss.
  const Environment& environment() const { return environment_; }

  // Moves the weights that are not on the preferred device to it.
  void MoveWeightsToDevice();

  Network MakeNetwork(Mode in_mode) const;

  // The program reads and updates `weights`, so it must not outlive this state.
  std::shared_ptr<const NetworkProgram> Compile(Network network, const Names& wrt);

  // The model in evaluation mode, which is compiled on first use.
  const NetworkProgram& Predictor();

  // Evaluation draws the same random numbers each time, and does not advance those of training.
  int64_t evaluation_seed() const { return SeedOf(seed, -1); }

  // A tied weight may be given under any of its names.
  void SetWeights(const NamedTensors& given);

  Names trainable;
  NamedTensors weights;  // Programs refer to its entries, so only their values may change.
  Mode mode;
  uint64_t seed;
  uint64_t draws = 0;  // The number of forward passes in training so far.

 private:
  ModelState(const v1::Model& model, const LossWeights& of_loss, v1::Precision precision);

  v1::Model model_;
  NamedTensors packed_;
  ProviderChoice providers_;
  Environment environment_;
  v1::Precision precision_;
  int threads_;
  int64_t memory_budget_;
  std::mutex predictor_mutex_;
  std::shared_ptr<const NetworkProgram> predictor_;
};

}  // namespace ortt
