// Reductions outside fused nodes. If there are too many terms for one team of lanes, further
// launches combine the partial results.
#pragma once

#include "training_ops/gpu/launch.h"

namespace ortt::gpu {

struct Reduction {
  int64_t result_count = 0;
  int64_t term_count = 0;
  bool terms_are_adjacent = false;  // If false, the results are adjacent in memory instead.
  std::string for_result;           // Code run for each result, whose index is `k`.
  std::string for_term;             // Code run for each of its terms, whose index is `r`.
  std::string op;                   // "Add", "Mul", "Max" or "Min".
  std::string term;                 // An expression.
  Operand results;                  // Dense.
};

Kernel Reduce(KernelContext& context, Launch& launch, const Reduction& reduction);

// Gives each row a team of lanes, for kernels that need a row's total before they can write the
// row. The body can use `row` and `size`, which is 0 for teams beyond the last row. FOR_ROW(j)
// loops over this lane's share of the row, and COMBINE_ROW(value, COMBINE) reduces a value of type
// `T` across the team.
Kernel ForRows(Launch& launch, int64_t rows, int64_t size, const std::string& body);

}  // namespace ortt::gpu
