// Tables of plain text.
#pragma once

#include <string>
#include <vector>

namespace mantissa::detail {

struct Table {
  std::vector<std::vector<std::string>> rows;  // the first holds the headings
  std::size_t names = 1;                       // so many columns are set to the left, and the rest to the right
};

std::string to_string(const Table& table);

/// `value` by a format of printf's, such as "%.1f".
std::string printed(const char* format, double value);

}  // namespace mantissa::detail
