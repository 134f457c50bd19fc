#include "ortt/trainer.h"

#include <cmath>

#include "api/access.h"
#include "api/losses.h"
#include "api/trainer_state.h"

namespace ortt::v1 {

struct Trainer::Inner : TrainerState {
  Inner(const Model& from, const TrainerOptions& given)
      : TrainerState(from, given),
        program(Compile(model.mode, model.trainable)),
        optimizer(rule, model.trainable, model.weights, model.environment()),
        accumulator(model.trainable, model.weights, model.environment()) {
    ORTT_CHECK(!program->program().graphs().stages.empty(), "the loss does not depend on any of {}",
               Listed(model.trainable));
    moments = optimizer.InitialState(model.weights);
  }

  std::shared_ptr<const NetworkProgram> Compile(Mode mode, const Names& wrt) const {
    const Registry& registry = *model.environment().registry;
    return model.Compile(WithLoss(model.MakeNetwork(mode), options, wrt.empty(), registry), wrt);
  }

  NetworkProgram::Pass Forward(const TensorMap& batch) const {
    return program->Forward(Access::Unwrap(batch), model.weights, SeedOf(model.seed, model.draws));
  }

  NamedTensors Backward(NetworkProgram::Pass pass) const {
    return program->Backward(std::move(pass),
                             {{kLoss, ortt::Tensor::Scalar(ortt::DType::kFloat64, 1)}});
  }

  std::shared_ptr<const NetworkProgram> program;
  Optimizer optimizer;
  Accumulator accumulator;
  mutable LruCache<bool, NetworkProgram> evaluator{1};
};

Trainer::Trainer(const Model& model, const TrainerOptions& options)
    : inner_(std::make_unique<Inner>(model, options)) {}
Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;
Trainer::~Trainer() = default;

std::vector<TensorInfo> Trainer::inputs() const {
  const Network& network = inner_->program->network();
  return Access::Describe(network.graph, network.data());
}

const std::vector<std::string>& Trainer::trainable() const { return inner_->model.trainable; }

double Trainer::Step(const TensorMap& batch) {
  Inner& s = *inner_;
  s.model.Settle(s.model.weights);
  for (NamedTensors& moment : s.moments) s.model.Settle(moment);
  NetworkProgram::Pass pass = s.Forward(batch);
  const double loss = s.program->Outputs(pass).at(kLoss).ToScalar();
  ORTT_CHECK(std::isfinite(loss), "the loss is {} after {} updates", loss, s.step);
  NamedTensors updated = s.program->Updates(pass);
  s.accumulator.Add(s.totals, s.Backward(std::move(pass)), s.program->options());

  for (auto& [name, tensor] : updated) {
    s.model.weights.at(name) = std::move(tensor);
    s.statistics.insert(name);
  }
  ++s.model.draws;
  if (++s.pending >= s.options.accumulation) {
    s.optimizer.Update(s.model.weights, s.moments, s.totals, learning_rate(), s.step + 1,
                       s.program->options());
    s.totals.clear();
    s.pending = 0;
    ++s.step;
  }
  return loss;
}

TensorMap Trainer::Gradients(const TensorMap& batch) const {
  const ModelState& model = inner_->model;
  return Access::Wrap(
      WithZeros(inner_->Backward(inner_->Forward(batch)), model.trainable, model.weights));
}

Evaluation Trainer::Evaluate(const TensorMap& batch) const {
  const Inner& s = *inner_;
  const auto program =
      s.evaluator.GetOrMake(true, [&] { return s.Compile(Mode::kEvaluation, {}); });
  NamedTensors outputs = program->Outputs(
      program->Forward(Access::Unwrap(batch), s.model.weights, SeedOf(s.model.seed, -1)));
  const double loss = outputs.extract(kLoss).mapped().ToScalar();
  return {loss, Access::Wrap(outputs)};
}

TensorMap Trainer::Predict(const TensorMap& inputs) const {
  return Access::Wrap(inner_->model.Predict(Access::Unwrap(inputs), inner_->model.weights));
}

int64_t Trainer::step() const { return inner_->step; }
double Trainer::learning_rate() const { return inner_->schedule.At(inner_->step); }
void Trainer::SetSchedule(const Schedule& schedule) { inner_->schedule = Checked(schedule); }

TensorMap Trainer::Weights() const {
  NamedTensors weights = inner_->model.weights;
  for (const std::string& name : trainable()) weights[name] = CopyOf(weights[name]);
  return Access::Wrap(weights);
}

void Trainer::SetWeights(const TensorMap& weights) {
  inner_->model.SetWeights(Access::Unwrap(weights));
}

void Trainer::Save(const std::filesystem::path& path, const Notes& notes) const {
  WriteCheckpoint(path, inner_->ToCheckpoint(notes));
}

Trainer::Notes Trainer::Load(const std::filesystem::path& path) {
  const Checkpoint checkpoint = ReadCheckpoint(path);
  return AtFile(path, [&] { return inner_->Restore(checkpoint); });
}

void Trainer::ExportWeights(const std::filesystem::path& path) const {
  inner_->CheckWeights();
  Safetensors contents{OnHost(inner_->model.weights), {{"format", "pt"}}};
  if (const std::optional<Manifest>& manifest = inner_->model.model().manifest()) {
    std::erase_if(contents.tensors,
                  [&](const auto& entry) { return !Contains(manifest->state, entry.first); });
    for (const auto& [alias, name] : manifest->aliases)
      contents.tensors[alias] = contents.tensors.at(name);
  }
  WriteSafetensors(path, contents);
}

void Trainer::ExportModel(const std::filesystem::path& path) const {
  inner_->CheckWeights();
  inner_->model.model().SaveForInference(OnHost(inner_->model.weights), path);
}

}  // namespace ortt::v1
