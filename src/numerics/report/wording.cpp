#include "wording.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace mantissa::detail {
namespace {

/// The length of the UTF-8 character at the start of `text`, or 0 if there is none.
std::size_t character_length(std::string_view text) {
  const auto first = static_cast<unsigned char>(text[0]);
  const auto length = static_cast<std::size_t>(std::countl_one(first));
  if (length == 0) return first < ' ' || first == 0x7f ? 0 : 1;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  std::uint32_t code = first & 0x7fU >> length;
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  constexpr std::uint32_t least[] = {0, 0, 0xa0, 0x800, 0x10000};
  return code < least[length] || code > 0x10ffff || code >> 11 == 0xd800 >> 11 ? 0 : length;
}

template <class Item, class Row>
Table table_of(std::vector<std::string> headings, std::size_t names, const std::vector<Item>& items, std::size_t most,
               const Row& row) {
  Table table{{std::move(headings)}, names};
  for (std::size_t i = 0; i < std::min(most, items.size()); ++i) {
    for (std::string& cell : table.rows.emplace_back(row(items[i]))) cell = printable(cell);
  }
  if (items.size() > most) table.rows.push_back({text("and ", items.size() - most, " more")});
  return table;
}

using Cells = std::vector<std::string>;

}  // namespace

std::string percent(double share) {
  if (!std::isfinite(share)) return text(share);
  return printed(share == 0 || share >= 0.0995 ? "%.0f%%" : share < 1e-6 ? "%.0e%%" : "%.2g%%", 100 * share);
}

std::string byte_count(std::int64_t bytes) {
  const auto size = static_cast<double>(bytes);
  return bytes < 1000      ? text(bytes, " B")
         : bytes < 1000000 ? printed("%.1f kB", size / 1e3)
                           : printed("%.1f MB", size / 1e6);
}

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const std::size_t length = character_length(text);
    result += length > 0 ? text.substr(0, length) : "\xef\xbf\xbd";
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return result;
}

const char* kind_name(amp::Finding::Kind kind) {
  constexpr const char* names[] = {"inf or NaN",   "no gradient",     "underflow",     "saturation",
                                   "lost updates", "amplified error", "skipped steps", "merged integers"};
  return names[static_cast<int>(kind)];
}

std::string run_summary(const amp::NumericsReport& report) {
  if (report.steps == 0) return "No training step has ended.";
  return text(report.steps, report.steps == 1 ? " step: " : " steps: ", report.watched_steps, " watched, ",
              report.skipped_steps, " skipped.");
}

std::string all_clear(const amp::NumericsReport& report) {
  if (report.ops.empty() && !report.comparison) return "No op has run under the watch.";
  const bool has_scale =
      std::ranges::any_of(report.timeline, [](const amp::TimelinePoint& point) { return point.scale != 1; });
  return text(
      "Nothing went wrong in what was watched: no inf or NaN reached the loss, and nothing that matters underflowed or "
      "saturated.",
      report.parameters.empty() ? "" : " Every parameter got a gradient.",
      report.skipped_steps > 0 && has_scale ? " A few skipped steps are how a loss scaler finds its scale." : "");
}

Table usage_table(const char* heading, const std::vector<amp::Usage>& usages, std::size_t most) {
  return table_of(
      {heading, "calls", "casts", "saved for backward"}, 2, usages, most, [](const amp::Usage& usage) -> Cells {
        return {usage.name, listed(usage.calls, [](const auto& each) { return text(each.second, " in ", each.first); }),
                text(usage.casts), byte_count(usage.saved_bytes)};
      });
}

Table tensor_table(const amp::NumericsReport& report, std::size_t most) {
  std::vector<const amp::TensorSummary*> tensors;
  tensors.reserve(report.tensors.size());
  for (const amp::TensorSummary& tensor : report.tensors) tensors.push_back(&tensor);
  std::ranges::stable_sort(tensors, std::greater(), [](const auto* t) {
    return std::array{t->underflow + t->saturated, t->subnormal};
  });
  return table_of(
      {"tensor", "role", "format", "exponents", "underflow", "subnormal", "saturated"}, 3, tensors, most,
      [](const amp::TensorSummary* t) -> Cells {
        const std::string range =
            t->exponents.empty() ? "none" : text(t->exponents.begin()->first, " to ", t->exponents.rbegin()->first);
        return {
            t->name, t->role, t->format, range, percent(t->underflow), percent(t->subnormal), percent(t->saturated)};
      });
}

Table parameter_table(const amp::NumericsReport& report, std::size_t most) {
  return table_of({"parameter", "dtype", "gradient", "update lost"}, 3, report.parameters, most,
                  [](const amp::ParameterSummary& p) -> Cells {
                    return {p.name, text(p.dtype),
                            p.gradient_is_zero ? "all zeros"
                            : p.got_gradient   ? "yes"
                            : p.is_frozen      ? "frozen"
                                               : "none",
                            p.update_lost ? printed("%.1f%%", 100 * *p.update_lost) : "-"};
                  });
}

Table op_error_table(const amp::Comparison& comparison, std::size_t most) {
  return table_of({"op", "format", "adds", "inputs' error", "result's", "gradient's"}, 2, comparison.ops, most,
                  [](const amp::OpError& op) -> Cells {
                    return {op.site + (op.in_backward ? " backward" : ""),
                            op.format,
                            percent(op.added),
                            percent(op.input_error),
                            percent(op.error),
                            percent(op.gradient_error)};
                  });
}

Table gradient_error_table(const amp::Comparison& comparison, std::size_t most) {
  return table_of({"gradient of", "error", "cosine"}, 1, comparison.parameters, most,
                  [](const amp::GradientError& p) -> Cells {
                    return {p.parameter, percent(p.error), printed("%.6f", p.cosine)};
                  });
}

}  // namespace mantissa::detail
