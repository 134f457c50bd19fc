// Combines many terms for each of many results: in teams of lanes through local memory, and, where
// the terms are too many for one team, in further launches. The order is the same on every run.
#pragma once

#include "training_ops/gpu/launch.h"

namespace ortt::gpu {

struct Total {
  std::string op;    // "Add", "Mul", "Max" or "Min".
  std::string term;  // An expression.
  Operand results;   // Dense.
};

struct Reduction {
  int64_t results = 0;
  int64_t terms = 0;
  bool terms_are_adjacent = false;  // In memory; rather than the results.
  std::string for_result;           // Code that sees `k`, the result's number.
  std::string for_term;             // Code that sees `r` too, the term's.
  std::vector<Total> totals;
};

Kernel Reduce(KernelContext& context, Launch& launch, const Reduction& reduction);

// The lanes that share this many adjacent terms: a power of two.
int64_t TeamFor(int64_t terms);

// Gives each row a team, for kernels that need a row's total before they can write it. The body
// sees `row`, and `size`, which is 0 past the last. FOR_ROW(j) visits the lane's share of it, and
// COMBINE_ROW(value, COMBINE) joins the lanes' values, of type `T`.
Kernel ForRows(Launch& launch, int64_t rows, int64_t size, const std::string& body);

}  // namespace ortt::gpu
