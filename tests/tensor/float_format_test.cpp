#include "tensor/float_format.h"

#include "autograd/tape.h"
#include "support/testing.h"
#include "tensor/element.h"

using namespace detail;

namespace {

const std::vector<DType> narrow_dtypes = {DType::f16, DType::bf16, DType::f8e4m3, DType::f8e5m2};

/// The value of a non-negative code by the textbook formula, as if the format had no inf or NaN.
double textbook(int code, const FloatInfo& info) {
  const int field = code >> info.mantissa_bits;
  const double fraction = std::ldexp(code % (1 << info.mantissa_bits), -info.mantissa_bits);
  return std::ldexp(field == 0 ? fraction : 1 + fraction, std::max(field, 1) - ((1 << (info.exponent_bits - 1)) - 1));
}

Tensor every_code(DType dtype, Device device) {
  const int64_t count = int64_t{1} << finfo(dtype).bits;
  std::vector<std::uint8_t> bytes;
  for (int64_t code = 0; code < count; ++code) {
    for (int64_t byte = 0; byte < size_of(dtype); ++byte) bytes.push_back(code >> 8 * byte);
  }
  return wrap(Array::from_host(bytes.data(), {count}, dtype, device));
}

}  // namespace

TEST_CASE("formats: every code widens to its value") {
  for (const Device device : test_devices()) {
    for (const DType dtype : narrow_dtypes) {
      INFO(dtype, " on ", device);
      const FloatInfo info = finfo(dtype);
      const int half = 1 << (info.bits - 1);
      Values expected;
      Values scalar;
      for (int code = 0; code < 2 * half; ++code) {
        double value = textbook(code % half, info);
        if (value > info.max) value = info.has_inf && code % (1 << info.mantissa_bits) == 0 ? INFINITY : NAN;
        expected.push_back(code < half ? value : -value);
        scalar.push_back(decode(code, format_of(dtype)));
      }
      const Tensor codes = every_code(dtype, device);
      CHECK_CLOSE(scalar, expected, 0);
      CHECK_CLOSE(values(codes), expected, 0);
      CHECK_CLOSE(values(scattered(codes).to(DType::f32)), expected, 0);
      CHECK_CLOSE(values(codes.to(DType::f32).to(dtype)), expected, 0);
      CHECK(std::signbit(codes.to(DType::f32).to(dtype)[half].item()));
    }
  }
}

TEST_CASE("formats: every tie rounds to even, and its neighbours away from it, from f32 and from f64") {
  for (const Device device : test_devices()) {
    for (const DType dtype : narrow_dtypes) {
      for (const DType source : {DType::f32, DType::f64}) {
        INFO(source, " to ", dtype, " on ", device);
        const FloatInfo info = finfo(dtype);
        auto next = [&](double value, float toward) {
          return source == DType::f64 ? std::nextafter(value, double{toward})
                                      : std::nextafter(static_cast<float>(value), toward);
        };
        const double overflow = info.has_inf ? INFINITY : NAN;
        Values given = {INFINITY, NAN, finfo(source).max, finfo(source).smallest_subnormal};
        Values expected = {overflow, NAN, overflow, 0};
        for (int code = 0; textbook(code, info) <= info.max; ++code) {
          const double low = textbook(code, info);
          const double tie = (low + textbook(code + 1, info)) / 2;
          const double high = low == info.max ? overflow : textbook(code + 1, info);
          given.insert(given.end(), {next(tie, 0), tie, next(tie, INFINITY)});
          expected.insert(expected.end(), {low, code % 2 == 0 ? low : high, high});
        }
        const Tensor x = tensor(given, source).to(device);
        CHECK_CLOSE(values(x.to(dtype)), expected, 0);
        CHECK_CLOSE(values(-(-x).to(dtype)), expected, 0);
      }
    }
  }
}

TEST_CASE("formats: nothing rounds twice on its way to a narrow type") {
  const double above_tie = 1 + 0x1p-11 + 0x1p-40;
  CHECK_EQ(full({}, above_tie, DType::f16).item(), 1 + 0x1p-10);
  CHECK_EQ(tensor({above_tie}, DType::f16).item(), 1 + 0x1p-10);
  const int64_t large = (int64_t{1} << 60) + (int64_t{1} << 52) + 1;
  CHECK_EQ(from_vector(std::vector{large}, {}).to(DType::bf16).item(), 0x1p60 + 0x1p53);
}

TEST_CASE("formats: floats become integers by truncating and saturating") {
  const Tensor x = tensor({-1.9, 1.9, 300, -1e30, 1e30, NAN});
  CHECK_EQ(values(x.to(DType::i32)), Values{-1, 1, 300, -0x1p31, 0x1p31 - 1, 0});
  CHECK_EQ(values(x.to(DType::u8)), Values{0, 1, 255, 0, 255, 0});
  CHECK_EQ(x.to(DType::i64).to_vector<int64_t>()[4], INT64_MAX);
  CHECK_EQ(tensor({0, 0.5, NAN}).to_vector<bool>(), std::vector{false, true, true});
}

TEST_CASE("formats: finfo and bits") {
  CHECK_EQ(finfo(DType::f16).max, 65504);
  CHECK_EQ(finfo(DType::f16).smallest_subnormal, 0x1p-24);
  CHECK_EQ(finfo(DType::bf16).eps, 0x1p-7);
  CHECK_EQ(finfo(DType::f8e4m3).max, 448);
  CHECK_EQ(finfo(DType::f8e5m2).max, 57344);
  CHECK_EQ(finfo(DType::f32).max, std::numeric_limits<float>::max());
  CHECK_EQ(finfo(DType::f64).smallest_subnormal, std::numeric_limits<double>::denorm_min());
  CHECK_EQ(format_bits(1.5, DType::f16), "0 01111 1000000000");
  CHECK_EQ(format_bits(-448, DType::f8e4m3), "1 1111 110");
  CHECK_EQ(format_bits(2, DType::f64), "0 10000000000 " + std::string(52, '0'));
  CHECK_ERROR(finfo(DType::i32), "finfo", "i32");
  CHECK_ERROR(format_bits(1, DType::u8), "format_bits", "u8");
}
