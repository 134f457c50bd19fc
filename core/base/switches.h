// The optimisations that the variable ORTT_DISABLE can turn off, to measure or to rule one out.
#pragma once

namespace ortt {

enum class Rewrite {
  kFuseElementwise,
  kFuseBias,
  kMergeScatters,
  kMergeSteps,
  kRecompute,
  kInPlace,
  kPackedProducts,
  kSkipZeroRows,
  kWinograd,
  kFactorSums,
  kHalfProducts,
  kNarrowIndices,
  kSharePlans,
};

// The variable is a list of names, or "all". It is read when a graph is compiled or planned.
// Throws for a name that is unknown.
bool IsEnabled(Rewrite rewrite);

}  // namespace ortt
