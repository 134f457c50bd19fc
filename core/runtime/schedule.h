// Orders the steps of a plan for a device that queues its work, and joins small steps.
#pragma once

#include "core/runtime/memory_planner.h"

namespace ortt {

// Moves small uploads and checks to the front, and makes one step of neighbouring steps that do not
// depend on each other and that the device can launch together. Call it before PlanMemory.
void ScheduleForDevice(Plan& plan, std::vector<InPlaceOffer>& offers, const Device& device);

}  // namespace ortt
