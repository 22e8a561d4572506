// NumPy's format: "\x93NUMPY", two bytes of version, the header's length, a Python dict as the header, and the
// elements.
//
//     {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
#include <algorithm>
#include <charconv>

#include "elements.h"
#include "files.h"

namespace mantissa {

using namespace detail;

namespace {

constexpr std::string_view magic = "\x93NUMPY";
constexpr std::uint64_t longest_header = 1'000'000;

class Header {
 public:
  Header(const InputFile& file, std::string_view dict) : file_(file), rest_(dict) {
    unsigned seen = 0;
    expect("{");
    while (!take("}")) {
      const std::string_view key = quoted();
      const unsigned field = key == "descr" ? 1 : key == "fortran_order" ? 2 : key == "shape" ? 4 : 0;
      if (field == 0 || seen & field)
        file_.refuse("its header has an unknown or repeated key, '", key.substr(0, 40), "'");
      seen |= field;
      expect(":");
      if (field == 1) read_type();
      if (field == 2 && !(fortran_order = take("True"))) expect("False");
      if (field == 4) read_shape();
      if (!take(",") && !rest_.starts_with('}')) expect("}");
    }
    if (seen != 7) file_.refuse("its header lacks descr, fortran_order or shape");
  }

  const StoredType* type = nullptr;
  bool big_endian = false;
  bool fortran_order = false;
  std::vector<std::uint64_t> sizes;

 private:
  bool take(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    const bool found = rest_.starts_with(token);
    if (found) rest_.remove_prefix(token.size());
    return found;
  }

  void expect(std::string_view token) {
    if (!take(token)) file_.refuse("its header is damaged: ", token, " is missing");
  }

  std::string_view quoted() {
    const char* quote = take("\"") ? "\"" : (expect("'"), "'");
    const std::string_view value = rest_.substr(0, rest_.find(quote));
    rest_.remove_prefix(value.size());
    expect(quote);
    return value;
  }

  void read_type() {
    if (take("[")) file_.refuse("it is a structured array: save each field as an array of its own");
    const std::string_view whole = quoted();
    const std::string_view code = whole.substr(whole.find_first_of("<>|=") == 0 ? 1 : 0);
    big_endian = whole.starts_with('>');
    const auto found = std::ranges::find(stored_types(), code, &StoredType::npy);
    if (!code.empty() && found != stored_types().end()) {
      type = &*found;
    } else if (code.starts_with('c')) {
      file_.refuse("it is a complex array: save its real and imaginary parts");
    } else if (code.starts_with('O')) {
      file_.refuse("it holds pickled Python objects, which can run code: save an array of numbers");
    } else {
      file_.refuse("its elements are '", whole.substr(0, 40),
                   "', which Mantissa lacks: convert them with astype, or for bf16 and FP8 use safetensors");
    }
  }

  void read_shape() {
    expect("(");
    while (!take(")")) {
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), sizes.emplace_back());
      if (error != std::errc()) file_.refuse("its shape is not a list of whole numbers from 0");
      rest_.remove_prefix(end - rest_.data());
      take("L");  // as Python 2 wrote them
      if (!take(",") && !rest_.starts_with(')')) expect(")");
    }
  }

  const InputFile& file_;
  std::string_view rest_;
};

}  // namespace

Tensor io::load_npy(const std::string& path) {
  const InputFile file("io::load_npy", path);
  const std::string start = file.text_at(0, 12);
  if (!start.starts_with(magic)) refuse_foreign(file, "an npy");
  if (start.size() < 12) file.refuse("it is cut short: it has no whole header");
  const int version = static_cast<unsigned char>(start[6]);
  if (version < 1 || version > 3) file.refuse("it is npy version ", version, ", and Mantissa reads 1 to 3");
  const std::uint64_t prefix = version == 1 ? 10 : 12;
  std::uint64_t length = 0;
  file.read(8, &length, prefix - 8);
  if (length > longest_header) file.refuse("its header has ", length, " bytes, and the limit is ", longest_header);
  if (prefix + length > file.size()) file.refuse("it is cut short: it has no whole header");

  const std::string dict = file.text_at(prefix, length);
  Header header(file, dict);
  const std::uint64_t bytes = stored_bytes(file, "the array", *header.type, header.sizes);
  const std::uint64_t available = file.size() - prefix - length;
  if (bytes != available) {
    file.refuse(bytes > available ? "it is cut short: " : "", "the array takes ", bytes, " bytes, and ", available,
                " follow the header");
  }

  // An array in Fortran's order is the transpose of one in ours, and stays a view of that.
  if (header.fortran_order) std::ranges::reverse(header.sizes);
  Array array = read_elements(file, "the array", prefix + length, *header.type, header.sizes, header.big_endian);
  for (std::size_t i = 0; header.fortran_order && i < array.rank() / 2; ++i)
    array = array.transposed(i, array.rank() - 1 - i);
  return wrap(array);
}

void io::save_npy(const std::string& path, const Tensor& tensor) {
  const char* op = "io::save_npy";
  const Array elements = host_elements(op, tensor);
  const StoredType& type = stored_type(elements.dtype());
  if (type.npy.empty())
    fail(op, "NumPy has no ", elements.dtype(), ": convert the tensor with to(DType::f32), or use io::save");

  std::string dict =
      text("{'descr': '", type.bytes == 1 ? "|" : "<", type.npy, "', 'fortran_order': False, 'shape': (");
  for (const std::int64_t size : elements.shape()) dict += text(size, ", ");
  dict += "), }";
  dict.resize((dict.size() + 11 + 63) / 64 * 64 - 11, ' ');  // so that the elements start at a multiple of 64
  const auto length = static_cast<std::uint16_t>(dict.size() + 1);
  const std::string header =
      std::string(magic) + std::string{1, 0, static_cast<char>(length), static_cast<char>(length >> 8)} + dict + '\n';

  OutputFile file(op, path);
  file.write(header.data(), header.size());
  file.write(elements.data(), elements.bytes());
  file.commit();
}

}  // namespace mantissa
