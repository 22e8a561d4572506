// Finding and reading the samples' data.
#pragma once

#include <string>

#include "gzip.h"

namespace support {

/// The contents of a file, unpacked if it is gzipped. Throws std::runtime_error, with the reason but not the path.
Bytes read_file(const std::string& path);

/// Where `path` is below /usr, /usr/local, or the folder into which `make samples` fetches `package`. Empty if nowhere.
std::string find_installed(const std::string& package, const std::string& path);

}  // namespace support
