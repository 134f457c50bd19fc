#include "core/base/switches.h"

#include <cstdlib>
#include <set>
#include <sstream>

#include "core/base/error.h"

namespace ortt {

bool IsEnabled(std::string_view name) {
  static const std::set<std::string> names = {
      "fuse-elementwise", "fuse-bias",       "merge-scatters", "merge-steps", "recompute",
      "in-place",         "packed-products", "skip-zero-rows", "winograd",    "factor-sums",
      "half-products",    "narrow-indices",  "share-plans",
  };
  const char* variable = std::getenv("ORTT_DISABLE");
  if (!variable) return true;
  bool is_enabled = true;
  std::istringstream list(variable);
  for (std::string item; std::getline(list, item, ',');) {
    ORTT_CHECK(item == "all" || names.contains(item),
               "ORTT_DISABLE names '{}', which is no rewrite", item);
    is_enabled &= item != "all" && item != name;
  }
  return is_enabled;
}

}  // namespace ortt
