#pragma once

#include <cstdint>
#include <vector>

namespace support {

using Bytes = std::vector<std::uint8_t>;

bool is_gzip(const Bytes& file);

/// The contents of a gzip file (RFC 1952). Throws std::runtime_error if it is cut short or damaged, or holds more than
/// `limit` bytes.
Bytes gunzip(const Bytes& file, std::size_t limit);

}  // namespace support
