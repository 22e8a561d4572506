// Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), or any data set in its four IDX files.
#pragma once

#include <mantissa.h>

namespace support {

struct Images {
  mantissa::Tensor pixels;  ///< u8 [count, height, width]
  mantissa::Tensor labels;  ///< i64 [count], from 0 to 9
};

struct ImageData {
  Images train;
  Images test;
};

/// Reads the files, gzipped or not, from `folder`. With no folder, it looks where Debian and `make samples` put them.
ImageData load_fashion_mnist(const std::string& folder);

/// Noisy patterns in ten classes, which stand in where the real files cannot be had.
ImageData generate_images();

}  // namespace support
