#include "api/model_state.h"

#include "api/access.h"

namespace ortt {

Mode ModeOf(v1::BatchNorm choice) {
  if (choice == v1::BatchNorm::kAsExported) return Mode::kAsExported;
  return choice == v1::BatchNorm::kLive ? Mode::kLiveStatistics : Mode::kFrozenStatistics;
}

ModelState::ModelState(const v1::Model& model, const v1::SessionOptions& options)
    : trainable(v1::Access::Unwrap(model).Choose(options.trainable, options.frozen)),
      weights(v1::Access::Unwrap(model).Weights(trainable)),
      mode(ModeOf(options.batch_norm)),
      seed(options.seed),
      model_(model),
      environment_(v1::Access::Unwrap(model).environment().On(options.providers)),
      threads_(options.threads),
      memory_budget_(options.memory_budget),
      initial_(weights) {}

const LoadedModel& ModelState::model() const { return v1::Access::Unwrap(model_); }

void ModelState::Settle(NamedTensors& tensors) const {
  DeviceMemory* const memory = environment_.memory();
  for (auto& [name, tensor] : tensors) tensor = tensor.In(memory);
}

std::shared_ptr<const NetworkProgram> ModelState::Compile(Network network, const Names& wrt) const {
  return std::make_shared<NetworkProgram>(std::move(network), wrt, environment_,
                                          model().functions(), threads_, memory_budget_);
}

NamedTensors ModelState::Predict(const NamedTensors& inputs,
                                 const NamedTensors& with_weights) const {
  const auto program =
      predictor_.GetOrMake(true, [&] { return Compile(MakeNetwork(Mode::kEvaluation), {}); });
  return program->Outputs(program->Forward(inputs, with_weights, SeedOf(seed, -1)));
}

void ModelState::SetWeights(const NamedTensors& given) {
  NamedTensors renamed;
  for (const auto& [name, tensor] : given) {
    const bool is_alias = model().manifest() && model().manifest()->aliases.contains(name);
    renamed[is_alias ? model().manifest()->aliases.at(name) : name] = tensor;
  }
  ReplaceWeights(weights, renamed);
}

}  // namespace ortt
