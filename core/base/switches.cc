#include "core/base/switches.h"

#include <algorithm>
#include <cstdlib>
#include <ranges>

namespace ortt {
namespace {

std::vector<std::string> NamesIn(const char* variable) {
  const char* list = std::getenv(variable);
  std::vector<std::string> names;
  for (const auto name : std::views::split(std::string_view(list ? list : ""), ','))
    names.emplace_back(name.begin(), name.end());
  return names;
}

bool Includes(const std::vector<std::string>& names, std::string_view wanted) {
  return std::ranges::any_of(names, [&](auto& name) { return name == wanted || name == "all"; });
}

}  // namespace

std::vector<std::string> DisabledOptimizations() { return NamesIn("ORTT_DISABLE"); }

bool IsEnabled(std::string_view name) { return !Includes(DisabledOptimizations(), name); }

bool IsDebugging(std::string_view aid) { return Includes(NamesIn("ORTT_DEBUG"), aid); }

}  // namespace ortt
