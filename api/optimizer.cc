#include "api/optimizer.h"

#include <cmath>

#include "training_ops/definitions/formulas.h"

namespace ortt {
namespace {

class Draft {
 public:
  explicit Draft(const Environment& environment)
      : environment_(environment), builder_(*environment.registry, graph_) {}

  Value Input(const std::string& name, DType dtype, bool is_donated = false) {
    builder_.set_node_name(name);
    graph_.inputs.push_back(
        graph_.AddValue({.name = name, .dtype = dtype, .is_donated = is_donated}));
    return builder_.Get(graph_.inputs.back());
  }

  Value Number(double number) { return builder_.Constant(Tensor::Scalar(DType::kFloat64, number)); }

  void Return(const Values& values) {
    for (const Value& value : values) graph_.outputs.push_back(value.id());
  }

  Program Finish() const {
    return {graph_, std::vector(graph_.outputs.size(), Ownership::kOwned), environment_.registry,
            environment_.providers};
  }

 private:
  const Environment& environment_;
  Graph graph_;
  Builder builder_;
};

// The factor that brings the norm of all the scaled gradients down to the limit, as PyTorch's does.
Value Clipped(Value scale, const Values& gradients, double limit) {
  Values squares;
  for (const Value& g : gradients) {
    const Value wide = Widened(g);  // float16 cannot hold the square of 256.
    squares.push_back(Cast(Total(wide * wide), DType::kFloat64));
  }
  const Value norm = Unary("Sqrt", Op("ortt::Accumulate", squares)) * scale;
  return scale * Binary("Min", limit / (norm + 1e-6), 1);
}

// Inputs: the rate, the step, each gradient, and each weight with its moments.
// Outputs: each weight with its moments.
Program MakeUpdate(const UpdateRule& rule, const Names& trainable, const NamedTensors& weights,
                   const Environment& environment) {
  rule.Check();
  Draft draft(environment);
  const Value rate = draft.Input("learning_rate", DType::kFloat64);
  const Value counted = draft.Input("step", DType::kFloat64);
  const Value step = rule.corrects_bias ? counted : draft.Number(INFINITY);
  Values gradients;
  for (const std::string& name : trainable) {
    gradients.push_back(draft.Input(name + "_grad", weights.at(name).dtype()));
  }
  Value scale = draft.Number(rule.gradient_scale);
  if (rule.max_gradient_norm > 0) scale = Clipped(scale, gradients, rule.max_gradient_norm);
  const Value decay =
      draft.Number(std::visit([](const auto& method) { return method.weight_decay; }, rule.method));
  const Names moments = rule.Moments();
  for (size_t index = 0; index < trainable.size(); ++index) {
    const auto donated = [&](const std::string& suffix) {
      return draft.Input(trainable[index] + suffix, gradients[index].dtype(), /*is_donated=*/true);
    };
    Values inputs = {donated(""), gradients[index], scale, rate, decay};
    for (const std::string& moment : moments) inputs.push_back(donated("/" + moment));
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

Program MakeAccumulate(const Names& trainable, const NamedTensors& weights,
                       const Environment& environment) {
  Draft draft(environment);
  for (const std::string& name : trainable) {
    const Value total = draft.Input(name + "_total", weights.at(name).dtype(), /*is_donated=*/true);
    draft.Return({total + draft.Input(name + "_grad", total.dtype())});
  }
  return draft.Finish();
}

Tensor FindOrAbsent(const NamedTensors& tensors, const std::string& name) {
  const auto entry = tensors.find(name);
  return entry == tensors.end() ? Tensor() : entry->second;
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

Optimizer::Optimizer(const UpdateRule& rule, Names trainable, const NamedTensors& weights,
                     const Environment& environment)
    : trainable_(std::move(trainable)),
      moment_count_(rule.Moments().size()),
      update_(MakeUpdate(rule, trainable_, weights, environment)) {}

Optimizer::State Optimizer::InitialState(const NamedTensors& weights) const {
  State state(moment_count_);
  for (NamedTensors& moment : state) {
    for (const std::string& name : trainable_) {
      moment[name] = ZerosOf(weights.at(name).dtype(), weights.at(name).shape());
    }
  }
  return state;
}

void Optimizer::Update(NamedTensors& weights, State& state, const NamedTensors& gradients,
                       double learning_rate, int64_t step, const RunOptions& options) const {
  Tensors inputs = {Tensor::Scalar(DType::kFloat64, learning_rate),
                    Tensor::Scalar(DType::kFloat64, static_cast<double>(step))};
  std::vector<Tensor*> changed;
  for (const std::string& name : trainable_) {
    inputs.push_back(FindOrAbsent(gradients, name));
    changed.push_back(&weights.at(name));
    for (size_t index = 0; index < moment_count_; ++index)
      changed.push_back(&state.at(index).at(name));
  }
  for (const Tensor* tensor : changed) inputs.push_back(*tensor);
  Tensors results = update_.Run(std::move(inputs), options);
  for (size_t index = 0; index < results.size(); ++index) {
    if (results[index]) *changed[index] = std::move(results[index]);
  }
}

Accumulator::Accumulator(Names trainable, const NamedTensors& weights,
                         const Environment& environment)
    : trainable_(std::move(trainable)), add_(MakeAccumulate(trainable_, weights, environment)) {}

void Accumulator::Add(NamedTensors& totals, NamedTensors gradients,
                      const RunOptions& options) const {
  if (!totals.empty()) {
    Tensors inputs;
    for (const std::string& name : trainable_) {
      inputs.insert(inputs.end(), {FindOrAbsent(totals, name), FindOrAbsent(gradients, name)});
    }
    Tensors sums = add_.Run(std::move(inputs), options);
    for (size_t index = 0; index < sums.size(); ++index) {
      if (sums[index]) totals[trainable_[index]] = std::move(sums[index]);
    }
  }
  totals.merge(gradients);
}

}  // namespace ortt
