// The part of TrainingStep that trades time for memory. For each shape of the inputs, it finds a
// variant of the step that recomputes enough saved tensors to meet the budget.
#include <mutex>

#include "api/training_step.h"
#include "core/autodiff/drop_order.h"
#include "core/runtime/specialize.h"

namespace ortt {
namespace {

int64_t PeakOf(const TrainingStep& step, const Tensors& inputs, int threads) {
  const auto estimate = step.Preview(inputs, threads);
  ORTT_CHECK(estimate,
             "a memory budget cannot be kept, since the model calls Python, has control flow, or "
             "has shapes that depend on data");
  return estimate->peak_bytes;
}

}  // namespace

class TrainingStep::Budget {
 public:
  using Variant = std::shared_ptr<const TrainingStep>;

  struct Finding {
    Variant variant;  // Null if none fits.
    size_t dropped = 0;
    int64_t least = 0;  // The lowest peak among the variants that were tried.
  };

  Budget(const TrainingStep& plain, Graph graph, int64_t bytes)
      : plain_(plain), graph_(std::move(graph)), bytes_(bytes) {}

  Variant VariantFor(const Tensors& inputs, int threads) {
    Dims key = {threads};
    for (const Tensor& input : inputs) {
      key.push_back(input.layout().rank());
      key.insert(key.end(), input.shape().begin(), input.shape().end());
    }
    return by_shapes_.GetOrMake(key, [&] { return Choose(inputs, threads); });
  }

  // Recomputing too much raises the peak again. So the search raises the number of recomputed
  // tensors in coarse steps until a variant fits, and only then bisects.
  Finding Search(const Tensors& inputs, int threads, int64_t bytes) const {
    constexpr size_t kSteps = 12;
    int64_t least = PeakOf(plain_, inputs, threads);
    const ValueIds order = OrderByCostOfDropping(
        graph_, ShapesFor(inputs, threads), plain_.graphs().saved, *plain_.environment().registry);
    const auto fitting = [&](size_t count) -> Variant {
      const ValueIds dropped(order.begin(), order.begin() + static_cast<int64_t>(count));
      Variant variant(new TrainingStep(plain_, graph_, dropped));
      const int64_t peak = PeakOf(*variant, inputs, threads);
      least = std::min(least, peak);
      return peak <= bytes ? variant : nullptr;
    };
    size_t too_few = 0;
    for (size_t step = 1; step <= kSteps; ++step) {
      size_t enough = order.size() * step / kSteps;
      Variant best = enough > too_few ? fitting(enough) : nullptr;
      while (best && enough - too_few > 1) {
        const size_t middle = (too_few + enough) / 2;
        const Variant variant = fitting(middle);
        (variant ? enough : too_few) = middle;
        if (variant) best = variant;
      }
      if (best) return {best, enough, least};
      too_few = enough;
    }
    return {.least = least};
  }

 private:
  // A search plans many variants, so those that were found for other shapes are tried first.
  Variant Choose(const Tensors& inputs, int threads) {
    if (PeakOf(plain_, inputs, threads) <= bytes_) return nullptr;
    const std::scoped_lock lock(mutex_);
    for (const auto& [count, variant] : found_) {
      if (PeakOf(*variant, inputs, threads) <= bytes_) return variant;
    }
    const Finding finding = Search(inputs, threads, bytes_);
    ORTT_CHECK(
        finding.variant,
        "a step does not fit the memory budget of {} bytes. The least that it can take is {} bytes",
        bytes_, finding.least);
    return found_.try_emplace(finding.dropped, finding.variant).first->second;
  }

  // The shape of each value of the graph.
  std::vector<Dims> ShapesFor(const Tensors& inputs, int threads) const {
    Graph exposed = graph_;
    exposed.outputs = graph_.inputs;
    for (const Node& node : graph_.nodes) {
      exposed.outputs.insert(exposed.outputs.end(), node.outputs.begin(), node.outputs.end());
    }
    const Environment& environment = plain_.environment();
    const Graph special = Specialize(
        exposed, inputs, Target(*environment.registry, environment.providers, threads).OnCpu());
    std::vector<Dims> shapes;
    for (const ValueInfo& info : graph_.values) shapes.push_back(info.shape.value_or(Dims()));
    for (size_t index = 0; index < exposed.outputs.size(); ++index) {
      shapes[exposed.outputs[index]] = special.shape(special.outputs[index]);
    }
    return shapes;
  }

  const TrainingStep& plain_;
  Graph graph_;  // The graph that `plain_` was split from.
  int64_t bytes_;
  LruCache<Dims, TrainingStep> by_shapes_{256};
  std::mutex mutex_;
  std::map<size_t, Variant> found_;  // By the number of tensors that each recomputes.
};

void TrainingStep::SetBudget(const Graph& graph, int64_t bytes) {
  ORTT_CHECK(bytes >= 0, "the memory budget cannot be {} bytes", bytes);
  if (bytes > 0) budget_ = std::make_shared<Budget>(*this, graph, bytes);
}

std::shared_ptr<const TrainingStep> TrainingStep::VariantFor(const Tensors& inputs,
                                                             int threads) const {
  return budget_ && !stages().empty() ? budget_->VariantFor(inputs, threads) : nullptr;
}

int64_t TrainingStep::LeastBudgetFor(const Tensors& inputs, int threads) const {
  ORTT_CHECK(budget_, "this step has no memory budget");
  return stages().empty() ? 1 : budget_->Search(inputs, threads, 0).least;
}

}  // namespace ortt
