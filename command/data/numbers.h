// Numbers as spreadsheets write them, with either decimal mark and with grouped thousands.
#pragma once

#include <optional>
#include <string_view>

#include "command/data/records.h"

namespace ortt {

// Nothing unless the cell is a finite number, true or false. `mark` is '.' or ','.
std::optional<double> ParseNumber(std::string_view cell, char mark);

bool IsNumber(std::string_view cell);

// The decimal mark that the cells use. Throws if they use both, or if a cell such as 1,234 stays
// ambiguous.
char FindDecimalMark(const Records& records);

}  // namespace ortt
