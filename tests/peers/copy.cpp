// Reads each file with Mantissa, and writes it again with ".copy" after its name, for exchange.py.
#include <mantissa.h>

using namespace mantissa;

int main(int argc, char** argv) {
  for (const std::string& path : std::vector<std::string>(argv + 1, argv + argc)) {
    if (path.ends_with(".npy")) {
      io::save_npy(path + ".copy", io::load_npy(path));
    } else {
      io::save(path + ".copy", io::load(path), io::load_metadata(path));
    }
  }
}
