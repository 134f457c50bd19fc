// How a launch shares out results that each have many terms. A team of lanes takes one piece of the
// terms of one result. The order of operations is the same on every run.
#pragma once

#include "training_ops/gpu/launch.h"

namespace ortt::gpu {

// The lanes that should share `terms` terms of each of `results` results: a power of two. Either
// the terms or the results are adjacent in memory, and a lane reads `width` of them at once.
int64_t TeamSize(int64_t results, int64_t terms, bool terms_are_adjacent, int64_t width = 1);

struct Teams {
  int64_t results = 0, terms = 0, piece_size = 0, team_size = 1;
  bool terms_are_adjacent = false;
};

// The body can use `result`, `piece`, and the piece's terms from `first_term` up to `end_term`. The
// team is `along` lanes that are `apart` apart, and this lane is its `member`. Teams beyond the
// last result have the result 0 and no terms, and `is_real` is false.
Kernel ForTeams(Launch& launch, const Teams& teams, const std::string& body);

}  // namespace ortt::gpu
