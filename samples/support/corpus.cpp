#include "corpus.h"

#include <array>

#include "files.h"

namespace support {

using namespace mantissa;

Tensor Corpus::encode(const std::string& text) const {
  std::vector<std::int64_t> ids;
  for (const char byte : text) {
    const std::size_t id = alphabet.find(byte);
    if (id == std::string::npos)
      throw std::runtime_error("byte " + std::to_string(ids.size() + 1) + " of \"" + text + "\" does not occur in " +
                               name);
    ids.push_back(static_cast<std::int64_t>(id));
  }
  return from_vector(ids, {std::ssize(ids)});
}

std::string Corpus::decode(const Tensor& ids) const {
  std::string text;
  for (const std::int64_t id : ids.to_vector<std::int64_t>())
    text += alphabet.empty() ? std::to_string(id) + " " : alphabet.substr(id, 1);
  return text;
}

Corpus read_text(const std::string& path) {
  const std::string file = path.empty() ? find_installed("text", "share/dictd/devil.dict.dz") : path;
  if (file.empty())
    throw std::runtime_error("the default text is not installed: run `make samples` to fetch it, or pass --text FILE");
  Bytes bytes;
  try {
    bytes = read_file(file);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(file + ": " + error.what());
  }
  Corpus corpus{path.empty() ? "The Devil's Dictionary" : path, {}, {}};
  std::array<bool, 256> occurs{};
  std::array<std::uint8_t, 256> ids{};
  for (const std::uint8_t byte : bytes) occurs[byte] = true;
  for (std::size_t byte = 0; byte < occurs.size(); ++byte) {
    ids[byte] = static_cast<std::uint8_t>(corpus.alphabet.size());
    if (occurs[byte]) corpus.alphabet += static_cast<char>(byte);
  }
  for (std::uint8_t& byte : bytes) byte = ids[byte];
  corpus.tokens = from_vector(bytes, {std::ssize(bytes)});
  return corpus;
}

Tensor read_ids(const std::string& path, std::int64_t vocabulary) {
  Tensor ids = flatten(io::load_npy(path));
  if (is_floating(ids.dtype()) || ids.dtype() == DType::boolean || ids.numel() == 0) {
    throw std::runtime_error(path + " should hold token ids, but holds " + to_string(ids.dtype()) +
                             to_string(ids.shape()));
  }
  for (const Tensor& extreme : {min(ids), max(ids)}) {
    if (const std::int64_t id = extreme.to_vector<std::int64_t>()[0]; id < 0 || id >= vocabulary) {
      throw std::runtime_error(path + " holds the id " + std::to_string(id) + ", but ids are from 0 to " +
                               std::to_string(vocabulary - 1));
    }
  }
  return ids;
}

}  // namespace support
