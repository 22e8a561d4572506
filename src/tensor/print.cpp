// Formats the elements of an array for people to read.
#include <algorithm>
#include <cmath>
#include <cstdio>

#include "array.h"
#include "element.h"
#include "kernels.h"

namespace mantissa::detail {
namespace {

constexpr std::int64_t summarise_above = 1000;  // elements
constexpr std::int64_t edge = 3;                // items shown at each end of a summarised axis
constexpr std::size_t line_width = 100;

/// Enough digits to tell neighbouring values of a 16-bit or 8-bit type apart, and a readable number for the others.
int significant_digits(DType dtype) { return dtype == DType::f64 ? 10 : dtype == DType::f32 ? 6 : 5; }

std::string format_element(const Array& element) {
  const DType dtype = element.dtype();
  if (dtype == DType::boolean) return load_element<std::int64_t>(dtype, element.data(), 0) != 0 ? "true" : "false";
  if (!is_floating(dtype)) return std::to_string(load_element<std::int64_t>(dtype, element.data(), 0));
  const auto value = load_element<double>(dtype, element.data(), 0);
  if (std::isnan(value)) return "nan";
  char digits[32];
  std::snprintf(digits, sizeof digits, "%.*g", significant_digits(dtype), value);
  return digits;
}

struct Printer {
  bool summarise = false;
  std::size_t width = 0;  // of the widest element so far

  std::string print(const Array& array, std::size_t indent) {
    if (array.rank() == 0) {
      const std::string element = format_element(array);
      width = std::max(width, element.size());
      return std::string(width - element.size(), ' ') + element;
    }
    const std::int64_t size = array.shape()[0];
    const auto per_line = static_cast<std::int64_t>(std::max(2 * edge + 1UL, (line_width - indent) / (width + 2)));
    std::string result = "[";
    for (std::int64_t i = 0; i < size; ++i) {
      if (i > 0) {
        const std::size_t breaks = array.rank() > 1 ? array.rank() - 1 : !summarise && i % per_line == 0;
        result += ',' + std::string(breaks, '\n') + std::string(breaks > 0 ? indent + 1 : 1, ' ');
      }
      if (summarise && i == edge && size > 2 * edge) {
        result += "...";
        i = size - edge - 1;
      } else {
        result += print(array.selected(0, i), indent + 1);
      }
    }
    return result + "]";
  }
};

}  // namespace

std::string format_values(const Array& array, std::size_t indent) {
  if (array.numel() == 0) return "[]";
  const Array host = transfer(array, Device::cpu());
  Printer printer{.summarise = array.numel() > summarise_above};
  printer.print(host, indent);  // the first pass finds the column width
  return printer.print(host, indent);
}

}  // namespace mantissa::detail
