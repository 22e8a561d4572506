#include "table.h"

#include <algorithm>
#include <cstdio>

namespace mantissa::detail {

std::string to_string(const Table& table) {
  std::vector<std::size_t> widths(table.rows.front().size());
  for (const auto& row : table.rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string lines;
  for (const auto& row : table.rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string gap(widths[i] - row[i].size(), ' ');
      lines += (i < table.names ? row[i] + gap : gap + row[i]) + "  ";
    }
    lines.erase(lines.find_last_not_of(' ') + 1) += '\n';
  }
  return lines;
}

std::string printed(const char* format, double value) {
  char digits[64];
  std::snprintf(digits, sizeof digits, format, value);
  return digits;
}

}  // namespace mantissa::detail
