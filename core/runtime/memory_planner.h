// Decides where each buffer of a plan lives, and for how long.
#pragma once

#include <vector>

#include "core/runtime/plan.h"

namespace ortt {

// Says that a step can write an output buffer over an input buffer.
struct InPlaceOffer {
  int step = 0;
  int output_buffer = 0;
  int input_buffer = 0;
};

// Takes the offers whose input dies at that step, gives the temporaries offsets in one arena, and
// schedules the allocation of outputs and the release of inputs.
void PlanMemory(Plan& plan, const std::vector<InPlaceOffer>& offers);

}  // namespace ortt
