// Finds the node from which a NaN or an infinity reaches the loss or a gradient.
#pragma once

#include "api/model_state.h"
#include "ortt/trainer.h"

namespace ortt::command {

// Runs forward and backward as one graph that also reports on every value. The search goes back
// from the results, since a NaN that reaches no result, as in the unused side of a Where, is
// harmless.
class NanFinder {
 public:
  NanFinder(const v1::Model& model, const v1::TrainerOptions& options);

  // Says which result is not finite, and why. Empty if all are.
  std::string Check(const NamedTensors& batch, const NamedTensors& weights, int64_t seed);

 private:
  // The worst kind of element that a value holds.
  enum class State { kFinite, kInfinite, kNan };

  ValueId Origin(ValueId value, const std::vector<State>& states) const;
  std::string Blame(ValueId value, const std::vector<State>& states) const;

  ModelState state_;
  Graph graph_;  // Its outputs are the loss and the gradients.
  std::vector<int> producers_;
  std::shared_ptr<const NetworkProgram> probes_;  // An output for each float, named by its number.
};

}  // namespace ortt::command
