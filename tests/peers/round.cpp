// Rounds the values of an npy file to a format, in place, for formats.py. Usage: round FILE EXPONENT MANTISSA SPECIALS
#include <mantissa.h>

using namespace mantissa;

int main(int argc, char** argv) {
  if (argc != 5) return 2;
  const Format format{std::stoi(argv[2]), std::stoi(argv[3]), static_cast<Specials>(std::stoi(argv[4]))};
  io::save_npy(argv[1], quantize(io::load_npy(argv[1]), format));
}
