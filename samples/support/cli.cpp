#include "cli.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <utility>

namespace support {
namespace {

void print_help(const std::string& program, const std::string& about, const std::vector<Flag>& flags) {
  std::printf("%s\n\nusage: %s [flags]\n", about.c_str(), program.c_str());
  for (const Flag& flag : flags) {
    const std::string form = "--" + flag.name +
                             (flag.takes == Takes::value     ? " VALUE"
                              : flag.takes == Takes::nothing ? ""
                                                             : " [VALUE]");
    const std::string fallback = flag.value.empty() ? "" : " (default: " + flag.value + ")";
    std::printf("  %-20s %s%s\n", form.c_str(), flag.help.c_str(), fallback.c_str());
  }
  std::printf("  %-20s %s\n", "--help", "print this");
}

}  // namespace

std::vector<Flag> training_flags(const std::string& default_precision, const std::vector<Flag>& own,
                                 const std::set<std::string>& without) {
  std::vector<Flag> flags = {
      {"precision", default_precision,
       "fp64, fp32, tf32, fp16, bf16, fp16-true, bf16-true, fp8, fp8-block, nvfp4, mxfp8, mxfp4, or as e5m3"},
      {"device", "cpu", "cpu, cuda or cuda:N"},
      {"seed", "0", "seeds the random numbers"},
      {"compile", "", "record the training step once, and replay it", Takes::nothing},
      {"report", "", "write what the precision did to this file: a page, or .json or .txt"},
      {"json", "", "end with the result as one line of JSON", Takes::nothing}};
  std::erase_if(flags, [&](const Flag& flag) { return without.contains(flag.name); });
  flags.insert(flags.end(), own.begin(), own.end());
  return flags;
}

Arguments::Arguments(const std::vector<Flag>& flags, const std::vector<std::string>& words) {
  for (const Flag& flag : flags) values_[flag.name] = flag.value;
  for (std::size_t i = 0; i < words.size(); ++i) {
    const std::size_t equals = words[i].find('=');
    const std::string name = words[i].substr(0, equals);
    const auto flag = std::ranges::find_if(flags, [&](const Flag& f) { return "--" + f.name == name; });
    if (flag == flags.end()) throw UsageError("unknown argument " + words[i]);
    std::string& value = values_[flag->name];
    given_.insert(flag->name);
    const bool has_value = equals != std::string::npos || (i + 1 < words.size() && !words[i + 1].starts_with("--"));
    if (flag->takes == Takes::nothing || (flag->takes == Takes::maybe_value && !has_value)) {
      if (equals != std::string::npos) throw UsageError(name + " takes no value");
      value = "on";
      continue;
    }
    value = !has_value ? "" : equals != std::string::npos ? words[i].substr(equals + 1) : words[++i];
    if (value.empty()) throw UsageError(name + " needs a value");
  }
}

std::int64_t Arguments::integer(const std::string& name, std::int64_t least) const {
  const std::string& word = text(name);
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (error != std::errc() || end != word.data() + word.size() || value < least) {
    throw UsageError("--" + name + " needs a whole number from " + std::to_string(least) + ", but got \"" + word +
                     "\"");
  }
  return value;
}

double Arguments::number(const std::string& name) const {
  const std::string& word = text(name);
  char* end = nullptr;
  const double value = std::strtod(word.c_str(), &end);
  if (*end != 0 || !std::isfinite(value) || value < 0) {
    throw UsageError("--" + name + " needs a number from 0, but got \"" + word + "\"");
  }
  return value;
}

void Arguments::set_default(const std::string& name, const std::string& value) {
  if (!given_.contains(name)) values_.at(name) = value;
}

std::string describe(mantissa::Device device) {
  return device.is_cuda() ? to_string(device) : "cpu, " + mantissa::cpu_isa();
}

int run(int argc, char** argv, const std::string& about, const std::vector<Flag>& flags,
        void (*sample)(const Arguments&)) {
  const std::string path = argv[0];
  const std::string program = path.substr(path.rfind('/') + 1);
  const std::vector<std::string> words(argv + 1, argv + argc);
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);  // a log file shows each line as it comes
  if (std::ranges::count(words, "--help") + std::ranges::count(words, "-h") > 0) {
    print_help(program, about, flags);
    return 0;
  }
  try {
    sample(Arguments(flags, words));
    return 0;
  } catch (const UsageError& error) {
    std::fprintf(stderr, "%s: %s (see --help)\n", program.c_str(), error.what());
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", program.c_str(), error.what());
    return 1;
  }
}

Progress::Progress(std::string label, std::int64_t total)
    : label_(std::move(label)), total_(total), on_terminal_(isatty(STDERR_FILENO) != 0) {}

Progress::~Progress() {
  if (on_terminal_) std::fputs("\r\033[K", stderr);
}

void Progress::show(std::int64_t done, const mantissa::amp::StepReport& report) {
  if (!on_terminal_ || since_drawn_.seconds() < 0.1) return;
  since_drawn_ = {};
  constexpr std::int64_t width = 24;
  const std::int64_t filled = std::min(width, width * done / total_);
  const std::string bar = std::string(filled, '#') + std::string(width - filled, '.');
  std::fprintf(stderr, "\r%s [%s] loss %.4g", label_.c_str(), bar.c_str(), report.loss());
  if (report.scale() != 1) std::fprintf(stderr, "  scale %g", report.scale());
  std::fputs("\033[K", stderr);
}

std::string json_line(const std::map<std::string, std::string>& words, const std::map<std::string, double>& numbers) {
  using Json = nlohmann::json;
  std::string members;
  auto add = [&](const std::string& key, const Json& value) {
    if (!members.empty()) members += ", ";
    members += Json(key).dump() + ": " + value.dump(-1, ' ', false, Json::error_handler_t::replace);
  };
  for (const auto& [key, word] : words) add(key, word);
  for (const auto& [key, number] : numbers) {
    const bool is_whole = std::abs(number) < 0x1p53 && number == std::trunc(number);  // a count has no ".0"
    add(key, is_whole ? Json(static_cast<std::int64_t>(number)) : Json(number));
  }
  return "{" + members + "}";
}

void print_json(const std::map<std::string, std::string>& words, const std::map<std::string, double>& numbers) {
  std::puts(json_line(words, numbers).c_str());
}

}  // namespace support
