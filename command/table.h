// Text in aligned columns.
#pragma once

#include "models/names.h"

namespace ortt::command {

// A heading, and the rows indented below it. Nothing if there are no rows.
std::string Section(const std::string& heading, const std::vector<Names>& rows);

std::string Joined(const Names& parts, std::string_view between);

}  // namespace ortt::command
