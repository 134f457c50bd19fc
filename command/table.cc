#include "command/table.h"

namespace ortt::command {

std::string Section(const std::string& heading, const std::vector<Names>& rows) {
  // One long name should not push every row aside.
  constexpr size_t kWidest = 60;
  std::vector<size_t> widths;
  for (const Names& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], std::min(row[i].size(), kWidest));
  }
  std::string text = rows.empty() ? "" : "\n" + heading + "\n";
  for (const Names& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) line += Format("  {:<{}}", row[i], widths[i]);
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

std::string Joined(const Names& parts, std::string_view between) {
  std::string text;
  for (const std::string& part : parts)
    text.append(&part == parts.data() ? "" : between).append(part);
  return text;
}

}  // namespace ortt::command
