// A plan whose memory is not yet assigned, and splicing such a plan into another.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/runtime/memory_planner.h"

namespace ortt {

struct Placed {
  Place place;
  Layout layout;
};

struct DraftPlan {
  Plan plan;
  std::vector<InPlaceOffer> offers;
  std::vector<Placed> outputs;
};

// Appends the steps of `block`, reading from `inputs`, and returns where they leave its outputs.
// `names` are those of the nodes that the block's labels give by number.
std::vector<Placed> Splice(const DraftPlan& block, std::span<const Placed> inputs,
                           std::span<const std::string> names, DraftPlan& into);

}  // namespace ortt
