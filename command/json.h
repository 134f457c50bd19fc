// JSON output. Only the files that print it include this, since it is slow to compile.
#pragma once

#include <nlohmann/json.hpp>

#include "command/terminal.h"

namespace ortt::command {

using Json = nlohmann::ordered_json;

// Names from a model need not be UTF-8.
inline void PrintJson(const Json& json) {
  Print(json.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n");
}

}  // namespace ortt::command
