#include "api/budgeted_program.h"

#include "core/autodiff/drop_order.h"
#include "core/runtime/specialize.h"

namespace ortt {
namespace {

int64_t PeakOf(const TrainingProgram& program, const Tensors& inputs, int threads) {
  const std::optional<StepForecast> forecast = program.Preview(inputs, threads);
  ORTT_CHECK(forecast,
             "a memory budget cannot be kept, since the model calls Python, has control flow, or "
             "has shapes that depend on data");
  return forecast->peak_bytes;
}

}  // namespace

BudgetedProgram::BudgetedProgram(Graph graph, ValueIds wrt, const Environment& environment,
                                 int64_t budget)
    : graph_(budget > 0 ? graph : Graph()),
      wrt_(std::move(wrt)),
      environment_(environment),
      budget_(budget),
      plain_(std::make_shared<TrainingProgram>(std::move(graph), wrt_, environment)) {
  ORTT_CHECK(budget >= 0, "the memory budget cannot be {} bytes", budget);
}

BudgetedProgram::Form BudgetedProgram::For(const Tensors& inputs, int threads) const {
  if (budget_ == 0 || plain_->graphs().stages.empty()) return plain_;
  Dims key = {threads};
  for (const Tensor& input : inputs) {
    key.push_back(input.layout().rank());
    key.insert(key.end(), input.shape().begin(), input.shape().end());
  }
  return by_shapes_.GetOrMake(key, [&] { return Choose(inputs, threads); });
}

int64_t BudgetedProgram::LeastFor(const Tensors& inputs, int threads) const {
  return plain_->graphs().stages.empty() ? 1 : Search(inputs, threads, 0).least;
}

// A search plans many forms, so those that other shapes have needed are tried first.
BudgetedProgram::Form BudgetedProgram::Choose(const Tensors& inputs, int threads) const {
  if (PeakOf(*plain_, inputs, threads) <= budget_) return plain_;
  const std::scoped_lock lock(mutex_);
  for (const auto& [count, form] : found_) {
    if (PeakOf(*form, inputs, threads) <= budget_) return form;
  }
  const Finding finding = Search(inputs, threads, budget_);
  ORTT_CHECK(
      finding.form,
      "a step does not fit the memory budget of {} bytes. The least that it can take is {} bytes",
      budget_, finding.least);
  return found_[finding.dropped] = finding.form;
}

// Dropping too much raises the peak again, so it goes up in steps before it bisects.
BudgetedProgram::Finding BudgetedProgram::Search(const Tensors& inputs, int threads,
                                                 int64_t budget) const {
  constexpr size_t kSteps = 12;
  int64_t least = PeakOf(*plain_, inputs, threads);
  const ValueIds order = OrderByCostOfDropping(graph_, ShapesFor(inputs, threads),
                                               plain_->graphs().saved, *environment_.registry);
  const auto fitting = [&](size_t count) -> Form {
    const ValueIds dropped(order.begin(), order.begin() + static_cast<int64_t>(count));
    auto form = std::make_shared<TrainingProgram>(graph_, wrt_, environment_, dropped);
    const int64_t peak = PeakOf(*form, inputs, threads);
    least = std::min(least, peak);
    return peak <= budget ? form : nullptr;
  };
  size_t too_few = 0;
  for (size_t step = 1; step <= kSteps; ++step) {
    size_t enough = order.size() * step / kSteps;
    Form best = enough > too_few ? fitting(enough) : nullptr;
    while (best && enough - too_few > 1) {
      const size_t middle = (too_few + enough) / 2;
      const Form form = fitting(middle);
      (form ? enough : too_few) = middle;
      if (form) best = form;
    }
    if (best) return {best, enough, least};
    too_few = enough;
  }
  return {.least = least};
}

std::vector<Dims> BudgetedProgram::ShapesFor(const Tensors& inputs, int threads) const {
  Graph exposed = graph_;
  exposed.outputs = graph_.inputs;
  for (const Node& node : graph_.nodes) {
    exposed.outputs.insert(exposed.outputs.end(), node.outputs.begin(), node.outputs.end());
  }
  const Graph special = Specialize(
      exposed, inputs, Target(*environment_.registry, environment_.providers, threads).OnCpu());
  std::vector<Dims> shapes;
  for (const ValueInfo& info : graph_.values) shapes.push_back(info.shape.value_or(Dims()));
  for (size_t index = 0; index < exposed.outputs.size(); ++index) {
    shapes[exposed.outputs[index]] = special.shape(special.outputs[index]);
  }
  return shapes;
}

}  // namespace ortt
