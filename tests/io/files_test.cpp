#include <sys/resource.h>

#include <csignal>
#include <random>

#include "scratch.h"

using namespace std::string_literals;
namespace fs = std::filesystem;

namespace {

std::string little_endian(std::uint64_t value, std::size_t bytes) {
  return {reinterpret_cast<const char*>(&value), bytes};
}

std::string safetensors(const std::string& header, const std::string& data = "") {
  return little_endian(header.size(), 8) + header + data;
}

std::string one_tensor(const std::string& dtype, const std::string& shape, const std::string& offsets,
                       const std::string& data) {
  return safetensors(R"({"t":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}}",
                     data);
}

std::string npy(const std::string& type, const std::string& shape, const std::string& data, char version = 1,
                const std::string& order = "False") {
  const std::string dict = "{'descr': " + type + ", 'fortran_order': " + order + ", 'shape': " + shape + "}\n";
  return "\x93NUMPY"s + version + '\0' + little_endian(dict.size(), version == 1 ? 2 : 4) + dict + data;
}

void check_same(const Tensor& got, const Tensor& expected) {
  CHECK_EQ(got.dtype(), expected.dtype());
  CHECK_EQ(got.shape(), expected.shape());
  CHECK_EQ(values(got), values(expected));
}

}  // namespace

TEST_CASE("files: every dtype and shape comes back, from any device and layout") {
  const Scratch scratch;
  StateDict saved;
  for (const auto& dtypes : {integer_dtypes, floating_dtypes}) {
    for (const DType dtype : dtypes) {
      for (const Shape& shape : {Shape{}, Shape{3}, Shape{2, 0}, Shape{3, 1, 5}}) {
        const Tensor x = scattered((4 * rand(shape)).to(dtype).to(test_devices().back()));
        saved.set("\"é\\\n" + std::to_string(saved.size()), x);
        if (dtype == DType::bf16 || dtype == DType::f8e4m3 || dtype == DType::f8e5m2) {
          CHECK_ERROR(io::save_npy(scratch.file, x), "NumPy has no");
          continue;
        }
        io::save_npy(scratch.file, x);
        check_same(io::load_npy(scratch.file), x);
      }
    }
  }
  io::save(scratch.file, saved, {{"format", "pt"}});
  const StateDict loaded = io::load(scratch.file);
  CHECK_EQ(values(loaded), values(saved));  // and so in the same order
  for (const auto& [name, tensor] : saved) check_same(loaded.at(name), tensor);
  CHECK(io::load_metadata(scratch.file) == io::Metadata{{"format", "pt"}});
  io::save(scratch.file, {});
  CHECK(io::load(scratch.file).empty());
}

TEST_CASE("files: an empty tensor comes back however long its other axes are") {
  const Scratch scratch;
  const Shape shape{0, 1 << 28, 1 << 28};
  io::save_npy(scratch.file, zeros(shape, DType::f64));
  CHECK_EQ(io::load_npy(scratch.file).shape(), shape);
  io::save(scratch.file, {{"none", zeros(shape, DType::f64)}});
  CHECK_EQ(io::load(scratch.file).at("none").shape(), shape);
}

TEST_CASE("safetensors: as others write them") {
  const Scratch scratch;
  const StateDict loaded = io::load(scratch.with(safetensors(
      R"({"\u00e9\ud83d\ude00": {"data_offsets": [1, 5], "extra": [{"a": null}], "shape": [], "dtype": "F32"},
          "__metadata__": null, "small": {"dtype": "I8", "shape": [1], "data_offsets": [0, 1]},
          "wide": {"dtype": "U16", "shape": [2], "data_offsets": [5, 9]}}  )",
      "\xfe\0\0\xc0\x3f\xff\xff\1\0"s)));
  check_same(loaded.at("é😀"), full({}, 1.5));
  check_same(loaded.at("small"), tensor({-2}, DType::i32));
  check_same(loaded.at("wide"), tensor({65535, 1}, DType::i32));
}

TEST_CASE("safetensors: space before the header, and a dtype that Mantissa lacks") {
  const Scratch scratch;
  for (const std::string& space : {""s, " "s, "\n\t\r "s, std::string(1000, ' ')}) {
    for (const std::string dtype : {"C64", "F8_E8M0", "F4"}) {
      const Warnings warnings;
      std::string header = space;
      header += R"({"__metadata__":{"a":"b"},"odd":{"dtype":")" + dtype + R"(","shape":[1],"data_offsets":[0,8]},)";
      header += R"("t":{"dtype":"U8","shape":[1],"data_offsets":[8,9]}})";
      scratch.with(safetensors(header, "12345678\7"));
      CHECK(io::load_metadata(scratch.file) == io::Metadata{{"a", "b"}});
      CHECK(warnings.seen.empty());
      CHECK_EQ(values(io::load(scratch.file)), Values{7});
      REQUIRE_EQ(warnings.seen.size(), 1);
      CHECK_NE(warnings.seen[0].find("\"odd\" is " + dtype), std::string::npos);
      CHECK_ERROR(io::load_npy(scratch.file), "io::load");
    }
  }
  CHECK_ERROR(io::load(scratch.with(safetensors(std::string(1000, ' ') + "[]"))), "not a JSON object");
  CHECK_ERROR(io::load_metadata(scratch.with(one_tensor("F4", "[2]", "[1,0]", "x"))), "a start and an end");
  CHECK_ERROR(io::load_metadata(scratch.with(one_tensor("F4", "[2]", "[0,9]", "x"))), "cut short");
}

TEST_CASE("safetensors: what is wrong is refused by name") {
  const Scratch scratch;
  auto twins = [](const std::string& second) {
    const std::string entry = R"({"dtype":"U8","shape":[1],"data_offsets":[0,1]})";
    return safetensors("{\"a\":" + entry + ",\"" + second + "\":" + entry + "}", "x");
  };
  for (const auto& bad : std::vector<std::pair<std::string, std::string>>{
           {"", "empty"},
           {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
           {"PK\3\4....archive/data.pkl", "PyTorch pickle"},
           {"PK\3\4....arr_0.npy", "npz"},
           {"\x80\4\x95 pickled", "Python pickle"},
           {npy("'|u1'", "()", "x"), "io::load_npy"},
           {little_endian(uint64_t{1} << 40, 8) + "{", "limit is 100000000"},
           {little_endian(100, 8) + "{}", "cut short"},
           {safetensors("{\"\xff\":1}"), "UTF-8"},
           {safetensors("{\"a\":" + std::string(100, '[')), "nested"},
           {twins("a"), "twice"},
           {twins("b"), "starts at 0"},
           {safetensors(R"({"__metadata__":{"a":1}})"), "map of strings"},
           {safetensors(R"({"a":3})"), "needs \"shape\""},
           {one_tensor("F32", "[1]", "[0,4]", "xx"), "cut short"},
           {one_tensor("U8", "[1]", "[0,1]", "xx"), "2 follow"},
           {one_tensor("F32", "[2]", "[0,4]", "xxxx"), "8 bytes"},
           {one_tensor("F32", "[-1]", "[0,4]", "xxxx"), "whole numbers"},
           {one_tensor("F32", "[4294967296,4294967296]", "[0,0]", ""), "too large"},
           {one_tensor("U8", "[1,1,1,1,1,1,1,1,1,1,1,1,1]", "[0,1]", "x"), "13 axes"},
           {one_tensor("C64", "[]", "[0,8]", "12345678"), "complex"},
           {one_tensor("U64", "[]", "[0,8]", std::string(8, '\xff')), "18446744073709551615"}}) {
    CHECK_ERROR(io::load(scratch.with(bad.first)), "io::load: " + scratch.file, bad.second);
  }
  CHECK_ERROR(io::load(scratch.folder), "folder");
  CHECK_ERROR(io::load(scratch.folder / "none"), "No such file");
}

TEST_CASE("npy: every version, order and endianness") {
  const Scratch scratch;
  for (const char version : {'\1', '\2', '\3'}) {
    check_same(io::load_npy(scratch.with(npy("'>i2'", "(2L, 3L)", "\0\1\0\2\0\3\0\4\0\5\xff\xfa"s, version, "True"))),
               tensor({1, 3, 5, 2, 4, -6}, {2, 3}, DType::i32));
  }
  check_same(io::load_npy(scratch.with(npy("\">f4\"", "()", "\x3f\xc0\0\0"s))), full({}, 1.5));
  check_same(io::load_npy(scratch.with(npy("'<u4'", "(1,)", "\xff\xff\xff\xff"))), tensor({0x1p32 - 1}, DType::i64));
  for (const auto& bad :
       std::vector<std::pair<std::string, std::string>>{{npy("'<c8'", "()", "12345678"), "complex"},
                                                        {npy("'|O'", "()", ""), "pickled"},
                                                        {npy("[('a', '<f4')]", "()", "1234"), "structured"},
                                                        {npy("'<U3'", "()", ""), "'<U3'"},
                                                        {npy("''", "()", "12"), "lacks"},
                                                        {npy("'<f4'", "(99999999999,)", "1234"), "cut short"},
                                                        {npy("'<f4'", "(-1,)", ""), "whole numbers"},
                                                        {npy("'<f4'", "()", "1234", 4), "version 4"},
                                                        {safetensors("{}"), "io::load"}}) {
    CHECK_ERROR(io::load_npy(scratch.with(bad.first)), bad.second);
  }
}

TEST_CASE("files: a mutated file loads or is an Error") {
  const Scratch scratch;
  const Warnings warnings;  // of tensors whose dtype has become an unknown one
  std::minstd_rand random(1);
  io::save(scratch.file, {{"a", ones({2, 3})}, {"b", arange(2)}}, {{"k", "v"}});
  for (const std::string& whole : {scratch.bytes(), npy("'>u2'", "(2, 1)", "abcd", 2, "True")}) {
    int refused = 0;
    for (int trial = 0; trial < 1000; ++trial) {
      std::string bytes = whole;
      for (unsigned edits = 1 + random() % 3; edits > 0; --edits)
        bytes[random() % bytes.size()] = "019-[]{}(),:\"' \xff"[random() % 17];
      if (random() % 8 == 0) bytes.resize(random() % bytes.size());
      scratch.with(bytes);
      refused +=
          wrong_error([&] { whole[0] == '\x93' ? values(io::load_npy(scratch.file)) : values(io::load(scratch.file)); },
                      {})
              .empty();
    }
    CHECK((refused > 500 && refused < 1000));
  }
}

TEST_CASE("files: a save that fails leaves the old file whole, and nothing else") {
  const Scratch scratch;
  scratch.with("old");
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{1000, before.rlim_max};  // as if the disk were full
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const std::string outcome = wrong_error([&] { io::save(scratch.file, {{"a", ones({1000})}}); }, {"cannot write"});
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  CHECK_EQ(outcome, "");
  CHECK_ERROR(io::save(scratch.file, {{"\xff", ones({1})}}), "UTF-8");
  CHECK_ERROR(io::save(scratch.file, {{"__metadata__", ones({1})}}), "cannot be named");
  CHECK_ERROR(io::save(scratch.folder / "none" / "a", {}), "No such file");
  CHECK_ERROR(io::save(scratch.folder, {}), "regular file");
  CHECK_EQ(scratch.bytes(), "old");
  CHECK_EQ(scratch.count(), 1);
}

TEST_CASE("files: saving keeps a link and the permissions") {
  const Scratch scratch;
  fs::permissions(scratch.with("old"), fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink("a file", scratch.folder / "link");
  io::save_npy(scratch.folder / "link", ones({}));
  CHECK_EQ(io::load_npy(scratch.file).item(), 1);
  CHECK(fs::status(scratch.file).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
}
