#include "plot.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <sstream>

namespace support {
namespace {

const char* colour_of(std::size_t series) {
  const char* colours[] = {"#1d2330", "#8a4fd3", "#d6402f", "#d9930d", "#1f9268",
                           "#2f6fde", "#7c8698", "#d857a8", "#17a9c4", "#8a5a2b"};
  return colours[series % std::size(colours)];
}

/// A white picture 375 high.
struct Canvas {
  explicit Canvas(std::size_t width) {
    out << "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 " << width
        << " 375' font-family='sans-serif' font-size='12'>\n"
        << "<rect width='" << width << "' height='375' fill='white'/>\n";
  }
  template <class Text>
  void label(double x, double y, const char* anchor, const Text& text) {
    out << "<text x='" << x << "' y='" << y << "' text-anchor='" << anchor << "'>" << text << "</text>\n";
  }

  std::ostringstream out;
};

/// 1, 2 or 5 times a power of ten, which cuts a span into at most six parts.
double tick_for(double span) {
  const double power = std::pow(10, std::floor(std::log10(span / 6)));
  return power * (span <= 6 * power ? 1 : span <= 12 * power ? 2 : span <= 30 * power ? 5 : 10);
}

}  // namespace

std::string text_plot(const std::vector<Series>& all, const std::string& unit) {
  std::vector<std::string> rows(21, std::string(54, ' '));
  for (std::size_t i = 0; i < all.size(); ++i) {
    for (const auto& [x, y] : all[i].points) {
      std::string& row = rows.at(20 - std::lround(y / 5));
      row.at(row.find(' ', std::lround((x - 4) * 4))) = static_cast<char>('a' + i);  // beside any that is there
    }
  }
  std::ostringstream out;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (i < all.size()) rows[i] += std::string{' ', ' ', static_cast<char>('a' + i), ' '} + all[i].name;
    out << std::setw(4) << (i % 4 == 0 ? std::to_string(100 - 5 * i) + "%" : "") << " |"
        << rows[i].erase(rows[i].find_last_not_of(' ') + 1) << '\n';
  }
  out << "     +" << std::string(52, '-') << "\n      " << std::left;
  for (int x = 4; x <= 16; x += 2) out << std::setw(8) << x;
  return out.str() + unit + "\n";
}

std::string svg_plot(const std::vector<Series>& all, const std::string& title) {
  auto across = [](double x) { return 60 + (x - 4) * 40; };
  auto up = [](double y) { return 340 - 3 * y; };
  Canvas canvas(700);
  std::ostringstream& out = canvas.out;
  canvas.label(300, 22, "middle", title);
  for (int y = 0; y <= 100; y += 20) {
    out << "<path d='M48 " << up(y) << "H552' stroke='#e4e5e1'/>\n";
    canvas.label(40, up(y) + 4, "end", y);
  }
  for (int x = 4; x <= 16; ++x) canvas.label(across(x), 360, "middle", x);
  for (std::size_t i = 0; i < all.size(); ++i) {
    const char* colour = colour_of(i);
    out << "<g fill='" << colour << "'><polyline fill='none' stroke-width='2' stroke='" << colour << "' points='";
    for (const auto& [x, y] : all[i].points) out << across(x) << ',' << up(y) << ' ';
    out << "'/>\n";
    for (const auto& [x, y] : all[i].points) out << "<circle r='4' cx='" << across(x) << "' cy='" << up(y) << "'/>\n";
    canvas.label(570, 50 + 20.0 * static_cast<double>(i), "start", all[i].name);
    out << "</g>\n";
  }
  return out.str() + "</svg>\n";
}

std::string svg_panels(const std::vector<Panel>& panels, const std::string& x_name) {
  Canvas canvas(400 * panels.size() + 170);
  std::ostringstream& out = canvas.out;
  double left = 55;
  for (const Panel& panel : panels) {
    const double last = panel.curves.front().points.back().first;
    auto across = [&](double x) { return std::round(3300 * x / last) / 10; };
    auto up = [&](double y) { return std::round(2900 * (panel.high - y) / (panel.high - panel.low)) / 10; };
    canvas.label(left + 165, 22, "middle", panel.title);
    canvas.label(left + 165, 366, "middle", x_name);
    const double x_tick = tick_for(last), y_tick = tick_for(panel.high - panel.low);
    for (int i = 0; i * x_tick <= last; ++i) canvas.label(left + across(i * x_tick), 348, "middle", i * x_tick);
    for (auto i = std::lround(std::ceil(panel.low / y_tick)); static_cast<double>(i) * y_tick <= panel.high; ++i) {
      const double y = static_cast<double>(i) * y_tick;
      out << "<path d='M" << left << ' ' << 40 + up(y) << "h330' stroke='#e4e5e1'/>\n";
      canvas.label(left - 8, 44 + up(y), "end", y);
    }
    out << "<svg x='" << left << "' y='40' width='330' height='290'>\n";  // which cuts off what is outside
    for (std::size_t i = 0; i < panel.curves.size(); ++i) {
      out << "<polyline fill='none' stroke-width='1.5' stroke='" << colour_of(i) << "' points='";
      for (const auto& [x, y] : panel.curves[i].points) {
        if (std::isfinite(y)) out << across(x) << ',' << up(y) << ' ';
      }
      out << "'/>\n";
    }
    out << "</svg>\n";
    left += 400;
  }
  for (std::size_t i = 0; i < panels.front().curves.size(); ++i) {
    out << "<g fill='" << colour_of(i) << "'>";
    canvas.label(left - 50, 50 + 20.0 * static_cast<double>(i), "start", panels.front().curves[i].name);
    out << "</g>\n";
  }
  return out.str() + "</svg>\n";
}

}  // namespace support
