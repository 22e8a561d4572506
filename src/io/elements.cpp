#include "elements.h"

#include <algorithm>
#include <bit>

#include "../tensor/kernels.h"
#include "../tensor/shape_rules.h"

namespace mantissa::detail {

static_assert(std::endian::native == std::endian::little, "files are read and written as they lie in memory");

std::span<const StoredType> stored_types() {
  using enum DType;
  static constexpr StoredType types[] = {{"F64", "f8", f64, 8},      {"F32", "f4", f32, 4},      {"F16", "f2", f16, 2},
                                         {"BF16", "", bf16, 2},      {"I64", "i8", i64, 8},      {"I32", "i4", i32, 4},
                                         {"F8_E4M3", "", f8e4m3, 1}, {"F8_E5M2", "", f8e5m2, 1}, {"U8", "u1", u8, 1},
                                         {"BOOL", "b1", boolean, 1}, {"I8", "i1", i32, 1},       {"I16", "i2", i32, 2},
                                         {"U16", "u2", i32, 2},      {"U32", "u4", i64, 4},      {"U64", "u8", i64, 8}};
  return types;
}

const StoredType& stored_type(DType dtype) { return *std::ranges::find(stored_types(), dtype, &StoredType::dtype); }

std::uint64_t stored_bytes(const File& file, const std::string& what, const StoredType& type,
                           const std::vector<std::uint64_t>& sizes) {
  if (sizes.size() > Shape::max_rank)
    file.refuse(what, " has ", sizes.size(), " axes, and the limit is ", Shape::max_rank);
  std::uint64_t extent = 1;  // the limit is that of a tensor, so whatever was saved loads
  for (const std::uint64_t size : sizes) {
    if (size > 0 && (__builtin_mul_overflow(extent, size, &extent) || extent > most_elements)) {
      file.refuse(what, " has a shape that is too large for any file");
    }
  }
  return std::ranges::count(sizes, 0) > 0 ? 0 : extent * type.bytes;
}

Array read_elements(const InputFile& file, const std::string& what, std::uint64_t offset, const StoredType& type,
                    const std::vector<std::uint64_t>& sizes, bool big_endian) {
  Array array(std::vector<std::int64_t>(sizes.begin(), sizes.end()), type.dtype, Device::cpu());
  auto* data = array.data<std::uint8_t>();
  const std::int64_t count = array.numel();
  file.read(offset, data, count * type.bytes);
  for (std::int64_t i = 0; big_endian && i < count; ++i)
    std::reverse(data + i * type.bytes, data + (i + 1) * type.bytes);

  // Widening goes from the last element down, so that it needs no second buffer.
  const int unused_bits = 64 - 8 * type.bytes;
  for (std::int64_t i = count; type.bytes < size_of(type.dtype) && i-- > 0;) {
    std::int64_t value = 0;
    std::memcpy(&value, data + i * type.bytes, type.bytes);
    store_element(type.dtype, data, i, type.npy[0] == 'i' ? value << unused_bits >> unused_bits : value);
  }
  for (std::int64_t i = 0; type.npy == "u8" && i < count; ++i) {
    const std::uint64_t value = array.data<std::uint64_t>()[i];
    if (value > INT64_MAX) file.refuse(what, " holds the unsigned value ", value, ", which does not fit in i64");
  }
  for (std::int64_t i = 0; type.dtype == DType::boolean && i < count; ++i) data[i] = data[i] != 0;
  return array;
}

Array host_elements(const char* op, const Tensor& tensor) {
  return contiguous(transfer(array_of(tensor, op), Device::cpu()));
}

bool opens_like_safetensors(const InputFile& file) {
  const std::string head = file.text_at(0, 512);
  const std::size_t first = head.find_first_not_of(json_spaces, 8);
  return head.size() > 8 && head[7] == 0 && (first == std::string::npos || head[first] == '{');
}

void refuse_foreign(const InputFile& file, const char* expected) {
  const std::string head = file.text_at(0, 512);
  const char* convert = "load it in Python, and write it with safetensors.torch.save_file or numpy.save";
  if (head.empty()) file.refuse("it is empty");
  if (head.starts_with("version https://git-lfs")) {
    file.refuse("it is a Git LFS pointer, not the data: run `git lfs pull`, or download the file itself");
  }
  if (head.starts_with("PK\3\4") || head.starts_with("PK\5\6")) {
    if (head.find(".pkl") != std::string::npos) file.refuse("it is a PyTorch pickle, which can run code: ", convert);
    file.refuse("it is a zip archive, such as an npz: unzip it, and read each .npy with io::load_npy");
  }
  if (head.starts_with("\x93NUMPY")) file.refuse("it is a NumPy array: read it with io::load_npy");
  if (opens_like_safetensors(file)) file.refuse("it is a safetensors file: read it with io::load");
  if (head.size() > 1 && head[0] == '\x80' && head[1] >= 2 && head[1] <= 5)
    file.refuse("it is a Python pickle, which can run code: ", convert);
  if (head.starts_with("\x1f\x8b")) file.refuse("it is compressed: unpack it with gunzip");
  if (head.starts_with("GGUF") || head.starts_with("\x89HDF"))
    file.refuse("it is a ", head[0] == 'G' ? "GGUF" : "HDF5", " file: ", convert);
  if (head.starts_with("<")) file.refuse("it is a web page, not the data: download the raw file");
  if (head.starts_with("{"))
    file.refuse("it is JSON. If it is the index of a sharded model, read each file that it names");
  file.refuse("it is not ", expected, " file, or its start is damaged");
}

}  // namespace mantissa::detail
