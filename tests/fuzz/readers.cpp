// A libFuzzer target for one reader, chosen by MANTISSA_READER. A file must load or be an Error, and what loads must
// come back the same after saving. `make fuzz` builds and runs it.
#include <mantissa.h>

#include <cstdlib>
#include <fstream>

using namespace mantissa;

namespace {

const bool is_npy = std::string(std::getenv("MANTISSA_READER")) == "npy";
const std::string path = std::getenv("MANTISSA_FUZZ_FILE");

StateDict load(const std::string& file) { return is_npy ? StateDict{{"", io::load_npy(file)}} : io::load(file); }
void save(const std::string& file, const StateDict& tensors) {
  is_npy ? io::save_npy(file, tensors.at("")) : io::save(file, tensors, {{"made by", "é\n"}});
}

}  // namespace

/// Writes the first files of the corpus, whose folder is the last argument.
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {  // NOLINT(readability-identifier-naming)
  const std::string folder = std::string((*argv)[*argc - 1]) + "/";
  for (const DType dtype : {DType::f64, DType::f16, DType::i32, DType::boolean}) {
    save(folder + to_string(dtype), {{"", ones({2, 3}, dtype)}, {"none", ones({0}, DType::bf16)}});
  }
  if (!is_npy) io::save_checkpoint(folder + "checkpoint", {{"step", 1}});
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  std::ofstream(path, std::ios::binary).write(data, static_cast<std::streamsize>(size));
  StateDict loaded;
  try {
    loaded = load(path);
    int step = 0;
    if (loaded.contains(".random")) io::load_checkpoint(path, {{"step", step}});
  } catch (const Error&) {
    return 0;
  }
  save(path, loaded);
  const StateDict again = load(path);
  for (const auto& [name, tensor] : loaded) {
    const Tensor& other = again.at(name);
    if (other.dtype() != tensor.dtype() || other.shape() != tensor.shape() ||
        any(other != tensor && !isnan(tensor)).item() != 0)
      std::abort();
  }
  return 0;
}
