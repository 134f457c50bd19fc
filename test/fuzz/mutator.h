// Changes a model field by field. Changing its bytes would mostly give files that do not parse.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace ortt::fuzz {

// Returns nothing if `bytes` is not a model. Nodes from `donor` may be spliced in.
std::optional<std::string> Mutated(std::string_view bytes, std::string_view donor, unsigned seed);

}  // namespace ortt::fuzz
