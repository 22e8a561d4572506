#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "support/testing.h"

/// A folder that lasts for one test, and a file in it.
struct Scratch {
  Scratch() { std::filesystem::create_directories(folder); }
  ~Scratch() { std::filesystem::remove_all(folder); }

  /// Makes the file hold `bytes`, and returns its path.
  const std::string& with(const std::string& bytes) const {
    std::ofstream(file, std::ios::binary) << bytes;
    return file;
  }
  std::string bytes() const {
    std::ifstream in(file, std::ios::binary);
    return {std::istreambuf_iterator<char>(in), {}};
  }
  /// The path of another file in the folder.
  std::string operator/(const char* name) const { return folder / name; }
  int64_t count() const { return std::distance(std::filesystem::directory_iterator(folder), {}); }

  std::filesystem::path folder = std::filesystem::temp_directory_path() / ("mantissa-test-" + std::to_string(getpid()));
  std::string file = folder / "a file";
};
