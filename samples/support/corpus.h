// A text as a sequence of token ids.
#pragma once

#include <mantissa.h>

namespace support {

struct Corpus {
  std::string name;
  mantissa::Tensor tokens;  ///< integers [length]
  std::string alphabet;     ///< the byte that each id stands for, or empty if the ids came as they are

  mantissa::Tensor encode(const std::string& text) const;
  /// The text, or with no alphabet the ids themselves.
  std::string decode(const mantissa::Tensor& ids) const;
};

/// The bytes of a file, with the vocabulary of those that occur. With no path, The Devil's Dictionary (Bierce, 1911).
Corpus read_text(const std::string& path);

/// The ids in an npy file, which must be below `vocabulary`.
mantissa::Tensor read_ids(const std::string& path, std::int64_t vocabulary);

}  // namespace support
