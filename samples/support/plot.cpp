#include "plot.h"

#include <cmath>
#include <iomanip>
#include <sstream>

namespace support {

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
  const char* colours[] = {"#1d2330", "#8a4fd3", "#d6402f", "#d9930d", "#1f9268", "#2f6fde", "#7c8698"};
  auto across = [](double x) { return 60 + (x - 4) * 40; };
  auto up = [](double y) { return 340 - 3 * y; };
  std::ostringstream out;
  auto label = [&](double x, double y, const char* anchor, const auto& text) {
    out << "<text x='" << x << "' y='" << y << "' text-anchor='" << anchor << "'>" << text << "</text>\n";
  };
  out << "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 700 375' font-family='sans-serif' font-size='12'>\n"
      << "<rect width='700' height='375' fill='white'/>\n";
  label(300, 22, "middle", title);
  for (int y = 0; y <= 100; y += 20) {
    out << "<path d='M48 " << up(y) << "H552' stroke='#e4e5e1'/>\n";
    label(40, up(y) + 4, "end", y);
  }
  for (int x = 4; x <= 16; ++x) label(across(x), 360, "middle", x);
  for (std::size_t i = 0; i < all.size(); ++i) {
    const char* colour = colours[i % std::size(colours)];
    out << "<g fill='" << colour << "'><polyline fill='none' stroke-width='2' stroke='" << colour << "' points='";
    for (const auto& [x, y] : all[i].points) out << across(x) << ',' << up(y) << ' ';
    out << "'/>\n";
    for (const auto& [x, y] : all[i].points) out << "<circle r='4' cx='" << across(x) << "' cy='" << up(y) << "'/>\n";
    label(570, 50 + 20.0 * static_cast<double>(i), "start", all[i].name);
    out << "</g>\n";
  }
  return out.str() + "</svg>\n";
}

}  // namespace support
