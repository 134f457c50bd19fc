// The learning rate at each step.
#pragma once

#include "ortt/trainer.h"

namespace ortt {

// Returns the schedule, or throws if its fields make no sense together.
v1::Schedule Checked(const v1::Schedule& schedule);

// The rate after `step` updates. It rises from 0 over the warm-up, and decays to 0 at the total.
double RateAt(const v1::Schedule& schedule, int64_t step);

}  // namespace ortt
