#include "core/base/switches.h"

#include <cstdlib>
#include <map>
#include <sstream>

#include "core/base/error.h"

namespace ortt {

bool IsEnabled(Rewrite rewrite) {
  using enum Rewrite;
  static const std::map<std::string, Rewrite> names = {
      {"fuse-elementwise", kFuseElementwise},
      {"fuse-bias", kFuseBias},
      {"merge-scatters", kMergeScatters},
      {"merge-steps", kMergeSteps},
      {"recompute", kRecompute},
      {"in-place", kInPlace},
      {"packed-products", kPackedProducts},
      {"skip-zero-rows", kSkipZeroRows},
      {"winograd", kWinograd},
      {"factor-sums", kFactorSums},
      {"half-products", kHalfProducts},
      {"narrow-indices", kNarrowIndices},
      {"share-plans", kSharePlans},
  };
  const char* variable = std::getenv("ORTT_DISABLE");
  if (!variable) return true;
  bool is_enabled = true;
  std::istringstream list(variable);
  for (std::string name; std::getline(list, name, ',');) {
    ORTT_CHECK(name == "all" || names.contains(name),
               "ORTT_DISABLE names '{}', which is no rewrite", name);
    is_enabled &= name != "all" && names.at(name) != rewrite;
  }
  return is_enabled;
}

}  // namespace ortt
