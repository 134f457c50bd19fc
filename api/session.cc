#include "ortt/session.h"

#include <mutex>

#include "api/access.h"
#include "api/model_state.h"

namespace ortt::v1 {

struct Session::Pass::Inner {
  std::shared_ptr<const NetworkProgram> program;
  NetworkProgram::Pass slots;
  TensorMap outputs;
};

struct Session::Inner {
  Inner(const Model& model, const SessionOptions& options, const Names& input_gradients)
      : state(model, options), wrt(state.trainable) {
    Network network = state.MakeNetwork(state.mode);
    const std::optional<Manifest>& manifest = state.model().manifest();
    for (const std::string& name : input_gradients) {
      FindValue(network.graph, network.data(), name, "input");
      ORTT_CHECK(!manifest || Contains(manifest->differentiated, name),
                 "the input '{}' did not require a gradient when the model was exported", name);
      wrt.push_back(name);
    }
    program = state.Compile(std::move(network), wrt);
  }

  NamedTensors Weights() const {
    const std::scoped_lock lock(mutex);
    return state.weights;
  }

  ModelState state;
  Names wrt;
  std::shared_ptr<const NetworkProgram> program;
  mutable std::mutex mutex;  // Over the weights and the count of draws.
};

const TensorMap& Session::Pass::outputs() const {
  ORTT_CHECK(inner_, "this Pass has been moved from");
  return inner_->outputs;
}

Session::Session(const Model& model, const SessionOptions& options,
                 const std::vector<std::string>& input_gradients)
    : inner_(std::make_unique<Inner>(model, options, input_gradients)) {}
Session::Session(Session&&) noexcept = default;
Session& Session::operator=(Session&&) noexcept = default;
Session::~Session() = default;

std::vector<TensorInfo> Session::inputs() const {
  const Network& network = inner_->program->network();
  return Access::Describe(network.graph, network.data());
}

std::vector<TensorInfo> Session::outputs() const {
  const Network& network = inner_->program->network();
  return Access::Describe(network.graph, network.outputs());
}

Session::Pass Session::Forward(const TensorMap& inputs) {
  ModelState& state = inner_->state;
  const NetworkProgram& program = *inner_->program;
  std::unique_lock lock(inner_->mutex);
  state.Settle(state.weights);
  const NamedTensors weights = state.weights;
  const int64_t seed = SeedOf(state.seed, state.draws++);
  lock.unlock();
  NetworkProgram::Pass slots = program.Forward(Access::Unwrap(inputs), weights, seed);
  lock.lock();
  for (const auto& [name, tensor] : program.Updates(slots)) state.weights.at(name) = tensor;
  lock.unlock();
  TensorMap outputs = Access::Wrap(program.Outputs(slots));
  Pass pass;
  pass.inner_ = std::make_shared<Pass::Inner>(
      Pass::Inner{inner_->program, std::move(slots), std::move(outputs)});
  return pass;
}

TensorMap Session::Backward(const Pass& pass, const TensorMap& output_gradients) const {
  const NetworkProgram& program = *inner_->program;
  ORTT_CHECK(pass.inner_ && pass.inner_->program == inner_->program,
             "this Pass is not from this Session");
  const NetworkProgram::Pass& slots = pass.inner_->slots;
  return Access::Wrap(WithZeros(program.Backward(slots, Access::Unwrap(output_gradients)),
                                inner_->wrt, program.Inputs(slots)));
}

TensorMap Session::Predict(const TensorMap& inputs) const {
  return Access::Wrap(inner_->state.Predict(Access::Unwrap(inputs), inner_->Weights()));
}

TensorMap Session::Weights() const { return Access::Wrap(inner_->Weights()); }

void Session::SetWeights(const TensorMap& weights) {
  const std::scoped_lock lock(inner_->mutex);
  inner_->state.SetWeights(Access::Unwrap(weights));
}

}  // namespace ortt::v1
