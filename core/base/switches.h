// The environment variables that turn optimisations off and debugging aids on. Each holds names
// with commas between them, or "all", and is read whenever a graph is compiled or planned.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace ortt {

// The names in ORTT_DISABLE.
std::vector<std::string> DisabledOptimizations();

// Whether ORTT_DISABLE leaves this optimisation on.
bool IsEnabled(std::string_view name);

// Whether ORTT_DEBUG asks for this aid: "log" or "verify".
bool IsDebugging(std::string_view aid);

}  // namespace ortt
