#include "files.h"

#include <filesystem>
#include <fstream>

namespace support {

namespace fs = std::filesystem;

Bytes read_file(const std::string& path) {
  if (!fs::exists(path)) throw std::runtime_error("there is no such file");
  if (fs::is_directory(path)) throw std::runtime_error("it is a folder");
  std::ifstream file(path, std::ios::binary);
  Bytes bytes;
  for (char chunk[1 << 16]; file.read(chunk, sizeof chunk).gcount() > 0;) {  // a pipe has no size to ask for
    bytes.insert(bytes.end(), chunk, chunk + file.gcount());
  }
  if (!file.eof()) throw std::runtime_error("it cannot be read");
  return is_gzip(bytes) ? gunzip(bytes, std::size_t{1} << 31) : bytes;
}

std::string find_installed(const std::string& package, const std::string& path) {
  for (const fs::path& prefix : {fs::path("/usr"), fs::path("/usr/local"), fs::path(MANTISSA_DEPS) / package / "usr"}) {
    if (fs::exists(prefix / path)) return prefix / path;
  }
  return {};
}

}  // namespace support
