// Percentages against numbers from 4 to 16, for a terminal and as a picture.
#pragma once

#include <string>
#include <vector>

namespace support {

struct Series {
  std::string name;
  std::vector<std::pair<double, double>> points = {};
};

/// Each series is drawn with a letter.
std::string text_plot(const std::vector<Series>& all, const std::string& unit);
std::string svg_plot(const std::vector<Series>& all, const std::string& title);

}  // namespace support
