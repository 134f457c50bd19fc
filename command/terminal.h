// Text for the standard output.
#pragma once

#include <string>
#include <string_view>

namespace ortt::command {

void Print(std::string_view text);

// With control characters escaped, since names from a file must not steer a terminal.
std::string Printable(std::string_view text);

}  // namespace ortt::command
