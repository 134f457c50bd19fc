// Trades time for memory: the forms of a training program that fit a budget for each shape.
#pragma once

#include <mutex>

#include "api/training_program.h"
#include "core/base/lru_cache.h"

namespace ortt {

// Threads may share it.
class BudgetedProgram {
 public:
  using Form = std::shared_ptr<const TrainingProgram>;

  // `budget` bounds StepForecast::peak_bytes. With 0 there is no bound.
  BudgetedProgram(Graph graph, ValueIds wrt, const Environment& environment, int64_t budget);

  // The form that recomputes only what is free.
  const Form& plain() const { return plain_; }

  // One that fits, and recomputes little. Throws if none does, and says the least that one needs.
  Form For(const Tensors& inputs, int threads) const;

  // The smallest budget that some form would fit.
  int64_t LeastFor(const Tensors& inputs, int threads) const;

 private:
  struct Finding {
    Form form;  // Null if none fits.
    size_t dropped = 0;
    int64_t least = 0;  // Of the peaks that were seen.
  };

  Form Choose(const Tensors& inputs, int threads) const;
  Finding Search(const Tensors& inputs, int threads, int64_t budget) const;
  std::vector<Dims> ShapesFor(const Tensors& inputs, int threads) const;

  Graph graph_;
  ValueIds wrt_;
  Environment environment_;
  int64_t budget_;
  Form plain_;
  mutable LruCache<Dims, TrainingProgram> by_shapes_{256};
  mutable std::mutex mutex_;
  mutable std::map<size_t, Form> found_;  // By how many tensors each drops.
};

}  // namespace ortt
