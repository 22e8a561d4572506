#pragma once

#include <mantissa.h>

namespace support {

/// The bytes of a PNG file, for a grey picture u8 [height, width].
std::string encode_png(const mantissa::Tensor& picture);

}  // namespace support
