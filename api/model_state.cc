#include "api/model_state.h"

#include "api/access.h"
#include "api/mixed_precision.h"

namespace ortt {
namespace {

Environment WithTf32(Environment environment, bool allows) {
  environment.allows_tf32 = allows;
  return environment;
}

void CheckTakesBFloat16(const LoadedModel& model, const Graph& network) {
  ORTT_CHECK(!model.manifest(),
             "a training model cannot take the precision bfloat16, since its backward pass is in "
             "the file");
  ORTT_CHECK(!UsesFloat16(network),
             "the precision bfloat16 is for a float32 model, and this one has float16 values");
  ORTT_CHECK(!model.environment().registry->has_replaced_gradients(),
             "the precision bfloat16 adds nodes to the model, so no gradient rule may be replaced");
}

}  // namespace

Mode ModeOf(v1::BatchNorm choice) {
  if (choice == v1::BatchNorm::kAsExported) return Mode::kAsExported;
  return choice == v1::BatchNorm::kLive ? Mode::kLiveStatistics : Mode::kFrozenStatistics;
}

ModelState::ModelState(const v1::Model& model, const v1::SessionOptions& options,
                       v1::Precision precision)
    : trainable(v1::Access::Unwrap(model).Choose(options.trainable, options.frozen)),
      weights(v1::Access::Unwrap(model).Weights(trainable)),
      mode(ModeOf(options.batch_norm)),
      seed(options.seed),
      model_(model),
      packed_(v1::Access::Unwrap(model).PackedWeights()),
      providers_(options.providers),
      environment_(
          WithTf32(v1::Access::Unwrap(model).environment(), precision == v1::Precision::kTf32)
              .On(providers_.built_in())),
      precision_(precision),
      threads_(options.threads),
      memory_budget_(options.memory_budget) {}

ModelState::ModelState(const v1::Model& model, const v1::TrainerOptions& options)
    : ModelState(model, LossWeights(options), options.precision) {}

ModelState::ModelState(const v1::Model& model, const LossWeights& of_loss, v1::Precision precision)
    : ModelState(model, of_loss.rest, precision) {
  for (const auto& [name, tensor] : of_loss.trained) {
    ORTT_CHECK(weights.emplace(name, tensor).second, "the model has a weight named '{}' too", name);
    trainable.push_back(name);
  }
  std::ranges::sort(trainable);
}

const LoadedModel& ModelState::model() const { return v1::Access::Unwrap(model_); }

void ModelState::MoveWeightsToDevice() {
  DeviceMemory* const memory = environment_.memory();
  for (auto& [name, weight] : weights) weight = weight.In(memory);
  for (auto& [name, levels] : packed_) levels = levels.In(memory);
}

Network ModelState::MakeNetwork(Mode in_mode) const {
  Names names = KeysOf(weights);
  std::ranges::move(KeysOf(packed_), std::back_inserter(names));
  return model().MakeNetwork(names, in_mode);
}

std::shared_ptr<const NetworkProgram> ModelState::Compile(Network network, const Names& wrt) {
  const auto find_weight = [&](const std::string& name) -> Tensor& {
    return (weights.contains(name) ? weights : packed_).at(name);
  };
  Environment environment = providers_.WithOwn(environment_);
  // Evaluation stays float32, so that it scores the model as it will be exported.
  environment.autocasts = precision_ == v1::Precision::kBFloat16 && !wrt.empty();
  if (environment.autocasts) CheckTakesBFloat16(model(), network.graph);
  return std::make_shared<NetworkProgram>(std::move(network), find_weight, wrt, environment,
                                          model().functions(), threads_, memory_budget_);
}

const NetworkProgram& ModelState::Predictor() {
  const std::scoped_lock lock(predictor_mutex_);
  if (!predictor_) predictor_ = Compile(MakeNetwork(Mode::kEvaluation), {});
  return *predictor_;
}

void ModelState::SetWeights(const NamedTensors& given) {
  NamedTensors renamed;
  for (const auto& [name, tensor] : given) {
    const bool is_alias = model().manifest() && model().manifest()->aliases.contains(name);
    renamed[is_alias ? model().manifest()->aliases.at(name) : name] = tensor;
  }
  for (const Tie& tie : model().ties()) {
    const auto half = renamed.extract(tie.other);
    if (!half) continue;
    const auto [stored, is_new] = renamed.try_emplace(tie.stored, AcrossTie(tie, half.mapped()));
    ORTT_CHECK(is_new || HaveOneValue(tie, stored->second, half.mapped()),
               "'{}' and '{}' are one tied weight, but are given different values. If they were "
               "trained apart, load that run's checkpoint",
               tie.stored, tie.other);
  }
  ReplaceWeights(weights, renamed);
}

}  // namespace ortt
