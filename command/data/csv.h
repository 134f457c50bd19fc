// Finds the table in a CSV file, and reads its columns.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ortt {

struct CsvOptions {
  std::optional<char> decimal_mark;
  std::optional<int64_t> header_line;  // 0 if there is no header.
};

struct Column {
  std::string name;  // From the header, or else its position, from 1.
  std::vector<double> values;
  // For a column with no numbers: its distinct texts in sorted order, which `values` then index.
  std::vector<std::string> classes;
  std::string fault;  // The first cell that is not a number, with its line. Empty if all are.
};

// Leaves out a title, blank rows and columns, and the row numbers that pandas and R write. Throws
// for a row that is too long.
std::vector<Column> ParseCsv(std::string_view bytes, const CsvOptions& options = {});

}  // namespace ortt
