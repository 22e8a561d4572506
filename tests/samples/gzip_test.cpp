#include "../../samples/support/gzip.h"

#include "support/testing.h"

using support::Bytes;

namespace {
// `printf abcabcabcabc | gzip -n`: a block with the fixed codes and a match.
const Bytes packed = {31, 139, 8, 0, 0, 0, 0, 0, 0, 3, 75, 76, 74, 78, 132, 33, 0, 52, 42, 110, 90, 12, 0, 0, 0};
}  // namespace

TEST_CASE("gzip: members follow one another") {
  Bytes twice = packed;
  twice.insert(twice.end(), packed.begin(), packed.end());
  const Bytes text = support::gunzip(twice, 100);
  CHECK_EQ(std::string(text.begin(), text.end()), "abcabcabcabcabcabcabcabc");
  CHECK_THROWS_AS(support::gunzip(twice, 5), std::runtime_error);
}

TEST_CASE("gzip: every cut is refused, and no flipped bit changes the result") {
  const Bytes text = support::gunzip(packed, 100);
  for (auto end = packed.begin(); end != packed.end(); ++end) {
    CHECK_THROWS_AS(support::gunzip({packed.begin(), end}, 100), std::runtime_error);
  }
  for (std::size_t bit = 0; bit < 8 * packed.size(); ++bit) {
    Bytes flipped = packed;
    flipped[bit / 8] ^= 1 << bit % 8;
    try {
      const Bytes result = support::gunzip(flipped, 100);
      CHECK_EQ(result, text);
    } catch (const std::runtime_error&) {
      continue;  // refusing is right too
    }
  }
}
