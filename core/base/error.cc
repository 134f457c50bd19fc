#include "core/base/error.h"

#include <fmt/format.h>

namespace ortt {

std::string FormatArguments(fmt::string_view format, fmt::format_args arguments) {
  return fmt::vformat(format, arguments);
}

}  // namespace ortt
