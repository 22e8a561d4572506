// Plots, for a terminal and as pictures.
#pragma once

#include <string>
#include <vector>

namespace support {

struct Series {
  std::string name;
  std::vector<std::pair<double, double>> points = {};
};

/// Percentages against numbers from 4 to 16. In the text, each series is drawn with a letter.
std::string text_plot(const std::vector<Series>& all, const std::string& unit);
std::string svg_plot(const std::vector<Series>& all, const std::string& title);

/// Curves against x from 0 on. Values beyond [low, high] are cut off.
struct Panel {
  std::string title;
  std::vector<Series> curves;
  double low, high;
};
/// Panels side by side, which have the same curves by name, and so one legend.
std::string svg_panels(const std::vector<Panel>& panels, const std::string& x_name);

}  // namespace support
