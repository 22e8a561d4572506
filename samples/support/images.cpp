#include "images.h"

#include <filesystem>

#include "files.h"

namespace support {

using namespace mantissa;
namespace fs = std::filesystem;

namespace {

constexpr std::int64_t classes = 10;

/// An IDX file of bytes is 0, 0, 8, the rank, a big-endian 32-bit size for each axis, and then the values.
Tensor parse_idx(Bytes bytes, int rank) {
  const std::ptrdiff_t header = 4 + 4 * rank;
  if (std::ssize(bytes) < header) throw std::runtime_error("the file is cut short: it has no whole header");
  if (Bytes(bytes.begin(), bytes.begin() + 4) != Bytes{0, 0, 8, static_cast<std::uint8_t>(rank)}) {
    throw std::runtime_error(std::string("it is not an IDX file of ") + (rank == 1 ? "labels" : "images"));
  }
  Shape shape;
  double count = 1;
  for (std::ptrdiff_t at = 4; at < header; at += 4) {
    shape.push_back(std::int64_t{bytes[at]} << 24 | bytes[at + 1] << 16 | bytes[at + 2] << 8 | bytes[at + 3]);
    count *= static_cast<double>(shape.back());
  }
  bytes.erase(bytes.begin(), bytes.begin() + header);
  const auto present = static_cast<double>(bytes.size());
  if (count == 0 || present != count) {
    throw std::runtime_error(std::string(present < count ? "the file is cut short: " : "") +
                             "its header gives the shape " + to_string(shape) + ", and " +
                             std::to_string(bytes.size()) + " values follow");
  }
  return from_vector(bytes, shape);
}

Tensor read_idx(const fs::path& folder, const std::string& name, int rank) {
  const fs::path packed = folder / (name + ".gz");
  const fs::path path = fs::exists(packed) ? packed : folder / name;
  if (!fs::exists(path)) throw std::runtime_error(packed.string() + " is missing, with or without its .gz");
  try {
    return parse_idx(read_file(path), rank);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(path.string() + ": " + error.what());
  }
}

Images read_images(const fs::path& folder, const std::string& part) {
  Images images{read_idx(folder, part + "-images-idx3-ubyte", 3), read_idx(folder, part + "-labels-idx1-ubyte", 1)};
  const std::string files = (folder / part).string() + "-*: ";
  if (images.pixels.size(0) != images.labels.size(0)) {
    throw std::runtime_error(files + std::to_string(images.pixels.size(0)) + " images have " +
                             std::to_string(images.labels.size(0)) + " labels");
  }
  if (const auto top = static_cast<int>(max(images.labels).item()); top >= classes) {
    throw std::runtime_error(files + "a label is " + std::to_string(top) + ", but they must be from 0 to 9");
  }
  return {images.pixels, images.labels.to(DType::i64)};
}

}  // namespace

ImageData load_fashion_mnist(const std::string& folder) {
  const fs::path from = folder.empty() ? find_installed("fashion-mnist", "share/datasets/fashion-mnist") : folder;
  if (from.empty())
    throw std::runtime_error("Fashion-MNIST is not installed: run `make samples` to fetch it, or pass --data DIR");
  ImageData data{read_images(from, "train"), read_images(from, "t10k")};
  if (data.train.pixels[0].shape() != data.test.pixels[0].shape()) {
    throw std::runtime_error(from.string() + ": training images are " + to_string(data.train.pixels[0].shape()) +
                             ", but test images are " + to_string(data.test.pixels[0].shape()));
  }
  return data;
}

ImageData generate_images() {
  const Tensor patterns = reshape(expand(16 * randn({classes, 7, 1, 7, 1}), {classes, 7, 4, 7, 4}), {classes, 28, 28});
  auto draw = [&](std::int64_t count) {
    const Tensor labels = randint(0, classes, {count});
    return Images{(128 + index_select(patterns, 0, labels) + 60 * randn({count, 28, 28})).to(DType::u8), labels};
  };
  return {draw(6000), draw(1000)};
}

}  // namespace support
