// How a recognised layer hands the results of its costly calls to backward.
#pragma once

#include "core/graph/registry.h"

namespace ortt {

// An operator whose formula has costly calls. The operator returns their results after its own, and
// backward hands them back after its first `inputs`. So differentiating the formula repeats no such
// call.
OpDef AroundCall(const char* name, Decomposition formula, size_t inputs,
                 std::vector<int> size_inputs, const std::vector<int>& trained);

// Makes the costly call, unless `c` has its results from the input `first_saved` on.
Values CallOnce(const Call& c, size_t first_saved, int results, const char* op, Values operands,
                const Attributes& attributes);

}  // namespace ortt
