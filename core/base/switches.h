// The optimisations that the variable ORTT_DISABLE can turn off, to measure or to rule one out.
#pragma once

#include <string_view>

namespace ortt {

// The variable is a list of names, or "all". It is read when a graph is compiled or planned.
// Throws for a name that is unknown.
bool IsEnabled(std::string_view name);

}  // namespace ortt
