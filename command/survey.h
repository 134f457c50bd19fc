// What `ortt inspect` finds out about a model, before it is put in any style.
#pragma once

#include "command/commands.h"
#include "core/runtime/support.h"

namespace ortt::command {

struct Survey {
  struct Entry {
    std::string name;
    DType dtype = DType::kUnknown;
    std::optional<std::vector<DeclaredSize>> shape;
    std::string role;  // Of a parameter.
  };

  struct Step {
    std::string name, op, provider;
    bool is_backward = false;
    Names inputs, outputs;  // Each is unique to its value. Constants are left out.
    std::string call;       // Of a host node, with its arguments in order.
  };

  int opset = 0;
  std::vector<Entry> inputs, outputs, parameters, saved;
  std::vector<Gap> gaps;
  std::vector<Step> nodes;               // Forward ones only, if there are gaps.
  std::map<std::string, int64_t> sizes;  // What was assumed for each symbol.
  std::optional<int64_t> peak_bytes;     // Of a step, beyond its weights and inputs.
  std::string why_no_peak;
  std::optional<Names>
      copies;  // Between the host and the device, in a step that has been planned for one.
};

Survey TakeSurvey(const Subject& subject, std::map<std::string, int64_t> sizes);

}  // namespace ortt::command
