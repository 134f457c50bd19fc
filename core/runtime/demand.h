// Works out on each run which parts of its tensors a plan needs, so that kernels can skip the rest.
// The answer is found by going through the steps backwards, in bytes of buffers. So views need no
// rules, and a new mask needs no new plan.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "core/runtime/memory_planner.h"

namespace ortt {

// Decides whether the plan's runs look for parts to skip. If so, moves to the front the steps that
// compute what the demand rules read, such as masks and labels. Call it before PlanMemory.
void PlanDemand(Plan& plan, std::vector<InPlaceOffer>& offers);

// For each step, the items that its kernel must compute, or nothing if it must compute all. The
// steps before `plan.first_skipping_step` have run, and `address` gives the memory of their
// results.
std::vector<std::optional<Region>> FindNeededItems(
    const Plan& plan, const std::function<void*(const Place&)>& address);

}  // namespace ortt
