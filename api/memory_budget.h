// Trades time for memory: for each shape of the inputs, finds a variant of a step that recomputes
// enough saved tensors to meet a budget.
#pragma once

#include <mutex>

#include "api/training_step.h"

namespace ortt {

// It is a part of the TrainingStep that owns it, whose methods of similar names describe these.
class MemoryBudget {
 public:
  using Variant = std::shared_ptr<const TrainingStep>;

  // `graph` is the one that `plain` is split from.
  MemoryBudget(const TrainingStep& plain, Graph graph, int64_t bytes)
      : plain_(plain), graph_(std::move(graph)), bytes_(bytes) {}

  Variant VariantFor(const Tensors& inputs, int threads) const;
  int64_t LeastFor(const Tensors& inputs, int threads) const;

 private:
  struct Finding {
    Variant variant;  // Null if none fits.
    size_t dropped = 0;
    int64_t least = 0;  // The lowest peak among the variants that were tried.
  };

  Variant Choose(const Tensors& inputs, int threads) const;
  Finding Search(const Tensors& inputs, int threads, int64_t bytes) const;
  std::vector<Dims> ShapesFor(const Tensors& inputs, int threads) const;

  const TrainingStep& plain_;
  Graph graph_;
  int64_t bytes_;
  mutable LruCache<Dims, TrainingStep> by_shapes_{256};
  mutable std::mutex mutex_;
  mutable std::map<size_t, Variant> found_;  // By the number of tensors that each recomputes.
};

}  // namespace ortt
