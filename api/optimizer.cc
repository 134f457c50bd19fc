#include "api/optimizer.h"

#include <algorithm>
#include <cmath>

#include "api/draft.h"

namespace ortt {
namespace {

// Reduces `scale` so that the joint norm of the scaled gradients is at most `limit`. The formula is
// that of PyTorch's clip_grad_norm_.
Value Clipped(Value scale, const Values& gradients, double limit) {
  Values squares;
  for (const Value& g : gradients) {
    const Value wide = Widened(g);  // float16 cannot hold the square of 256.
    squares.push_back(Cast(Total(wide * wide), DType::kFloat64));
  }
  const Value norm = Sqrt(Op("ortt::Accumulate", squares)) * scale;
  return scale * Min(limit / (norm + 1e-6), 1);
}

// Inputs: the rate, the step, each gradient, and each weight with its moments.
// Outputs: each weight with its moments.
Program MakeUpdate(const UpdateRule& rule, const Names& names, const Tensors& weights,
                   const Environment& environment) {
  rule.Check();
  Draft draft(environment);
  const Value rate = draft.Input("learning_rate", DType::kFloat64);
  const Value counted = draft.Input("step", DType::kFloat64);
  const Value step = rule.corrects_bias ? counted : draft.Number(INFINITY);
  Values gradients;
  for (size_t index = 0; index < names.size(); ++index)
    gradients.push_back(draft.Input(names[index] + "_grad", weights[index].dtype()));
  Value scale = draft.Number(rule.gradient_scale);
  if (rule.max_gradient_norm > 0) scale = Clipped(scale, gradients, rule.max_gradient_norm);
  const Value decay =
      draft.Number(std::visit([](const auto& method) { return method.weight_decay; }, rule.method));
  const Names moments = rule.Moments();
  for (size_t index = 0; index < names.size(); ++index) {
    const auto donated = [&](const std::string& suffix, DType dtype) {
      return draft.Input(names[index] + suffix, dtype, /*is_donated=*/true);
    };
    const DType own = weights[index].dtype();
    const DType kept = rule.widens_moments && IsHalf(own) ? DType::kFloat32 : own;
    Values inputs = {donated("", own), gradients[index], scale, rate, decay};
    for (const std::string& moment : moments) inputs.push_back(donated("/" + moment, kept));
    const int outputs = 1 + static_cast<int>(moments.size());
    if (const auto* adam = std::get_if<v1::AdamW>(&rule.method)) {
      inputs.insert(inputs.end(), {draft.Number(adam->beta1), draft.Number(adam->beta2),
                                   draft.Number(adam->epsilon), step});
      draft.Return(Ops(outputs, "ortt::AdamW", inputs, {{"decay", rule.decay}}));
    } else {
      if (outputs > 1) inputs.push_back(draft.Number(std::get<v1::Sgd>(rule.method).momentum));
      draft.Return(Ops(outputs, "ortt::SGD", inputs));
    }
  }
  return draft.Finish();
}

Program MakeAccumulate(const Names& names, const Tensors& weights, const Environment& environment) {
  Draft draft(environment);
  for (size_t index = 0; index < names.size(); ++index) {
    const DType dtype = weights[index].dtype();
    const Value total = draft.Input(names[index] + "_total", dtype, /*is_donated=*/true);
    draft.Return({total + draft.Input(names[index] + "_grad", dtype)});
  }
  return draft.Finish();
}

}  // namespace

void UpdateRule::Check() const {
  const auto check = [](const char* name, double value, double limit = INFINITY) {
    ORTT_CHECK(value >= 0 && value < limit, "{} must be at least 0 and below {}, not {}", name,
               limit, value);
  };
  check("the largest gradient norm", max_gradient_norm);
  std::visit([&](const auto& any) { check("the weight decay", any.weight_decay); }, method);
  if (const auto* adam = std::get_if<v1::AdamW>(&method)) {
    check("beta1", adam->beta1, 1);
    check("beta2", adam->beta2, 1);
    check("epsilon", adam->epsilon);
  } else {
    check("the momentum", std::get<v1::Sgd>(method).momentum);
  }
}

Names UpdateRule::Moments() const {
  const auto* sgd = std::get_if<v1::Sgd>(&method);
  if (!sgd) return {"mean", "mean_square"};
  return sgd->momentum > 0 ? Names{"velocity"} : Names();
}

Optimizer::Optimizer(const UpdateRule& rule, const Names& names, const Tensors& weights,
                     const Environment& environment)
    : moment_count_(rule.Moments().size()),
      update_(MakeUpdate(rule, names, weights, environment)) {}

Optimizer::State Optimizer::InitialState(const Tensors& weights) const {
  State state(moment_count_);
  for (Tensors& moment : state) moment = ZerosLikeEach(weights);
  return state;
}

void Optimizer::Update(Tensors& weights, State& state, const Tensors& gradients,
                       double learning_rate, int64_t step, const RunOptions& options) const {
  Tensors inputs = {Tensor::Scalar(DType::kFloat64, learning_rate),
                    Tensor::Scalar(DType::kFloat64, static_cast<double>(step))};
  inputs.insert(inputs.end(), gradients.begin(), gradients.end());
  std::vector<Tensor*> changed;
  for (size_t index = 0; index < weights.size(); ++index) {
    changed.push_back(&weights[index]);
    for (size_t moment = 0; moment < moment_count_; ++moment)
      changed.push_back(&state.at(moment).at(index));
  }
  for (const Tensor* tensor : changed) inputs.push_back(*tensor);
  Tensors results = update_.Run(std::move(inputs), options);
  for (size_t index = 0; index < results.size(); ++index) {
    if (results[index]) *changed[index] = std::move(results[index]);
  }
}

Accumulator::Accumulator(const Names& names, const Tensors& weights, const Environment& environment)
    : add_(MakeAccumulate(names, weights, environment)) {}

void Accumulator::Add(Tensors& totals, Tensors gradients, const RunOptions& options) const {
  if (std::ranges::count(totals, Tensor()) == std::ssize(totals)) {
    totals = std::move(gradients);
    return;
  }
  Tensors inputs;
  for (size_t index = 0; index < totals.size(); ++index)
    inputs.insert(inputs.end(), {totals[index], gradients[index]});
  Tensors sums = add_.Run(std::move(inputs), options);
  for (size_t index = 0; index < sums.size(); ++index) {
    if (sums[index]) totals[index] = std::move(sums[index]);
    if (!totals[index]) totals[index] = std::move(gradients[index]);
  }
}

Tensors ZerosLikeEach(const Tensors& tensors) {
  Tensors zeros;
  for (const Tensor& tensor : tensors) zeros.push_back(ZerosOf(tensor.dtype(), tensor.shape()));
  return zeros;
}

}  // namespace ortt
