#include "support/testing.h"

namespace {

/// Every value of a format that is not negative, in order, straight from the meaning of its codes.
Values all_values(const Format& format) {
  const int m = format.mantissa_bits;
  const int bias = (1 << (format.exponent_bits - 1)) - 1;
  const int reserved = format.specials == Specials::inf_and_nan ? 1 << m
                       : format.specials == Specials::nan_only  ? 1
                                                                : 0;
  Values list;
  for (int code = 0; code < (1 << (format.exponent_bits + m)) - reserved; ++code) {
    list.push_back(std::ldexp(code % (1 << m) + (code >> m > 0 ? 1 << m : 0), std::max(code >> m, 1) - bias - m));
  }
  return list;
}

Values rounded(const Values& list, const Format& format, Rounding rounding = Rounding::nearest,
               DType dtype = DType::f32, Device device = {}) {
  return values(quantize(tensor(list, dtype).to(device), format, rounding));
}

}  // namespace

TEST_CASE("formats: every code, every tie and their neighbours") {
  std::vector<Format> formats = {{4, 3, Specials::nan_only}, {2, 1, Specials::none}, {3, 2, Specials::none}, {5, 10}};
  for (int e = 2; e <= 8; ++e) formats.insert(formats.end(), {{e, 1}, {e, 4}});
  formats.insert(formats.end(), {{1, 3}, {1, 2, Specials::none}, {1, 2, Specials::nan_only}});
  for (const Format& format : formats) {
    const Values codes = all_values(format);
    CHECK_EQ(finfo(format).max, codes.back());
    CHECK_EQ(finfo(format).smallest_subnormal, codes[1]);
    Values given, nearest, toward_zero;
    for (std::size_t i = 0; i + 1 < codes.size(); ++i) {
      const double sign = i % 3 == 0 ? -1 : 1;
      const auto tie = static_cast<float>((codes[i] + codes[i + 1]) / 2);
      for (const double x :
           {codes[i], double{std::nextafter(tie, 0.0F)}, double{tie}, double{std::nextafter(tie, INFINITY)}}) {
        given.push_back(sign * x);
        nearest.push_back(sign * codes[x < tie || (x == tie && i % 2 == 0) ? i : i + 1]);
        toward_zero.push_back(sign * codes[i]);
      }
    }
    for (const Device device : test_devices()) {
      for (const DType dtype : {DType::f32, DType::f64}) {
        if (device.is_cuda() && codes.size() > 1000) continue;
        INFO(format, " from ", dtype, " on ", device);
        CHECK_CLOSE(rounded(given, format, Rounding::nearest, dtype, device), nearest, 0);
        CHECK_CLOSE(rounded(given, format, Rounding::toward_zero, dtype, device), toward_zero, 0);
      }
    }
  }
}

TEST_CASE("formats: agree with the dtypes, also at the ends") {
  manual_seed(0);
  const Tensor x = concat({randn({4000}, DType::f64) * pow(2.0, randint(-155, 131, {4000}, DType::f64)),
                           tensor({INFINITY, -INFINITY, NAN, 464, 465, 65519, 65520}, DType::f64)});
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16, DType::f8e4m3, DType::f8e5m2}) {
    for (const Tensor& from : {x, x.to(DType::f32)})
      CHECK_CLOSE(values(quantize(from, Format::of(dtype))), values(from.to(dtype)), 0);
  }
  const Values ends = {1e6, -3e38, INFINITY, NAN};
  CHECK_CLOSE(rounded(ends, {.exponent_bits = 5, .mantissa_bits = 2, .saturate = true}), {57344, -57344, INFINITY, NAN},
              0);
  CHECK_CLOSE(rounded(ends, {5, 2}, Rounding::toward_zero), {57344, -57344, INFINITY, NAN}, 0);
  CHECK_CLOSE(rounded(ends, {2, 1, Specials::none}), {6, -6, INFINITY, NAN}, 0);
}

TEST_CASE("formats: stochastic rounding is unbiased") {
  manual_seed(0);
  constexpr int64_t draws = 40000;
  const Tensor x = tensor({1.03, -1.2, 0.0001, 100, 1.25});
  const Values gaps = {0.25, 0.25, 0x1p-8, 16, 0};
  const Tensor y = quantize(expand(x, {draws, 5}), {4, 2}, Rounding::stochastic).to(DType::f64);
  for (int i = 0; i < 5; ++i) {
    const Tensor column = select(y, 1, i);
    CHECK_EQ((max(column) - min(column)).item(), gaps[i]);
    CHECK_LE(std::abs(mean(column).item() - x[i].item()), 4 * gaps[i] / 2 / std::sqrt(draws));  // four deviations
  }
}

TEST_CASE("formats: block scales") {
  Values row(34, 0.7);
  row[0] = 7 * 4;
  row[1] = 5;
  row[32] = 0x1p-20;
  row[33] = -3 * 0x1p-20;
  for (const Device device : test_devices()) {
    const Values floor = rounded(row, Format::mxfp4(), Rounding::nearest, DType::f32, device);  // a scale of 4
    const Values up = rounded(row, Format::mxfp4(BlockScale::round_up), Rounding::nearest, DType::f32, device);  // of 8
    CHECK_CLOSE({floor[0], floor[1], floor[2], floor[32], floor[33]}, {24, 4, 0, row[32], row[33]}, 0);
    CHECK_CLOSE({up[0], up[1], up[2], up[32], up[33]}, {32, 4, 0, row[32], row[33]}, 0);
  }
  CHECK_CLOSE(rounded({0, 0}, Format::mxfp8()), {0, 0}, 0);
  CHECK_CLOSE(rounded({500, 1}, Format::mxfp8()), {448, 1}, 0);
  CHECK_CLOSE(rounded({448, 0x1p-9}, Format::mxfp8(BlockScale::round_up)), {448, 0x1p-9}, 0);
  CHECK_CLOSE(rounded({INFINITY, 1}, Format::mxfp8()), {NAN, NAN}, 0);
  CHECK_CLOSE(rounded({0x1p-130, 0x1p-138}, Format::mxfp8()), {0x1p-130, 0}, 0);  // a scale is at least 2^-127
  const Tensor x = randn({40, 3});
  CHECK_CLOSE(values(quantize(x, Format::mxfp4(), Rounding::nearest, 0)),
              values(transpose(quantize(transpose(x, 0, 1), Format::mxfp4()), 0, 1)), 0);
}

TEST_CASE("formats: powers of two, and integers") {
  CHECK_EQ(finfo(Format{3, 0, Specials::none}).max, 16);
  CHECK_EQ(finfo(Format{3, 0, Specials::nan_only}).max, 8);
  CHECK_EQ(to_string(Format::integer(4)), "int4 by row");
  for (const Device device : test_devices()) {
    auto as = [&](const Values& list, const Format& format) { return rounded(list, format, {}, DType::f32, device); };
    CHECK_EQ(as({0.1, 0.2, -1.4, 1.6, 100}, {3, 0, Specials::none}), Values{0, 0.25, -1, 2, 16});
    CHECK_EQ(as({0.4, -2.5, 3.5, 100}, {0, 3}), Values{0, -2, 4, 7});
    CHECK_EQ(as({14, -3.1, 0.9}, Format::integer(4)), Values{14, -4, 0});
  }
}

TEST_CASE("formats: every shape of block has the scale of its own amax, along any axis") {
  manual_seed(0);
  const Tensor x = randn({2, 35, 70}) * exp(2 * randn({2, 35, 1}));
  struct Case {
    BlockShape shape;
    int64_t size, axis, rows, columns;
  };
  using enum BlockShape;
  for (const Case& each : {Case{run, 16, 2, 1, 16},
                           {run, 5, 2, 1, 5},
                           {run, 1, 2, 1, 1},
                           {run, 8, 1, 8, 1},
                           {run, INT64_MAX, 1, 35, 1},
                           {square, 32, 2, 32, 32},
                           {square, 3, 1, 3, 3},
                           {row, 32, 2, 1, 70},
                           {row, 32, 1, 35, 1}}) {
    const Tensor expected = clone(x);
    for (const Tensor& matrix : split(expected, 1, 0)) {
      for (const Tensor& band : split(matrix, each.rows, 1)) {
        for (const Tensor& block : split(band, each.columns, 2)) {
          const Tensor scale = max(abs(block)) / 7;
          block.copy_(round(block / scale) * scale);
        }
      }
    }
    for (const Device device : test_devices()) {
      INFO(Format::integer(4, each.shape, each.size), " along ", each.axis, " on ", device);
      CHECK_CLOSE(values(quantize(x.to(device), Format::integer(4, each.shape, each.size), {}, each.axis)),
                  values(expected), 0);
    }
  }
  const Tensor scale = max(abs(x)) / 127;
  for (const Device device : test_devices())
    CHECK_CLOSE(values(quantize(x.to(device), Format::integer(8, BlockShape::tensor))),
                values(round(x / scale) * scale), 0);
}

TEST_CASE("formats: NVFP4's two scales") {
  // The amax makes the tensor's scale 1. Then the blocks have the scales 448, E4M3(100 / 6) = 16, 0 and 0.
  Values row(50, 0), expected(50, 0);
  row[0] = expected[0] = 2688;
  row[1] = 700, expected[1] = 672;
  row[16] = 100, expected[16] = 96;
  row[17] = -40, expected[17] = -32;
  row[48] = 1e-3;
  for (const Device device : test_devices()) {
    for (const DType dtype : {DType::f32, DType::f64}) {
      for (const double unit : {1.0, 0x1p-90, 0x1p90}) {
        const Tensor x = tensor(row, dtype).to(device) * unit;
        CHECK_EQ(values(quantize(x, Format::nvfp4()) / unit), expected);
      }
    }
    CHECK_EQ(rounded({0, 0}, Format::nvfp4(), {}, DType::f32, device), Values{0, 0});
    row.push_back(INFINITY);
    CHECK(std::isnan(rounded(row, Format::nvfp4(), {}, DType::f32, device).front()));
    row.pop_back();
  }
}

TEST_CASE("formats: stochastic rounding has the same bits on every device, and for any number of threads") {
  const Tensor x = randn({130, 259});
  auto draw = [&](Device device, int threads, int64_t axis) {
    const Threads limit(threads);
    manual_seed(1);
    return values(quantize(x.to(device), Format::nvfp4(), Rounding::stochastic, axis));
  };
  for (const Device device : test_devices()) {
    for (const int64_t axis : {0, 1}) CHECK_CLOSE(draw(device, 3, axis), draw(Device::cpu(), 1, axis), 0);
  }
}

TEST_CASE("formats: quantize passes its gradient on, takes any shape, and refuses bad input") {
  const Tensor x = parameter(tensor({0.3, 1.7}, DType::f64));
  const Tensor slope = grad(sum(square(quantize(x, {3, 1}))), {x}, {.create_graph = true})[0];
  CHECK_CLOSE(values({slope, grad(sum(slope), {x})[0]}), {0.5, 3, 2, 2}, 0);
  for (const Shape& shape : {Shape{}, Shape{0, 3}, Shape{3, 0}, Shape{2, 3, 37}}) {
    const Tensor y = randn(shape, DType::bf16);
    CHECK_EQ(quantize(y, Format::mxfp8()).shape(), shape);
    CHECK_CLOSE(values(quantize(scattered(y), Format::mxfp4())), values(quantize(y.to(DType::f64), Format::mxfp4())),
                0);
  }
  CHECK_ERROR(quantize(x, {9, 1}), "0 to 8", "9 and 1");
  CHECK_ERROR(quantize(x, {4, -1}), "0 to 23");
  CHECK_ERROR(quantize(x, {1, 0}), "no code is left");
  CHECK_ERROR(quantize(x, Format::integer(1)), "no code is left");
  CHECK_ERROR(quantize(x, Format::integer(8, BlockShape::run, 0)), "block size", "is 0");
  CHECK_ERROR(quantize(x, {.block = BlockScale::nearest, .scale = {0, 7}}), "0 exponent", "cannot hold a scale");
  CHECK_ERROR(quantize(x, {.exponent_bits = 2, .block = BlockScale::floor, .tensor_scale = true}), "tensor_scale");
  CHECK_ERROR(quantize(x, {.exponent_bits = 2, .block_size = 16}), "BlockScale::none");
  CHECK_ERROR(quantize(x, {8, 3, Specials::none}), "inf_and_nan");
  CHECK_ERROR(quantize(arange(3), {4, 3}), "quantize", "i64[3]");
  CHECK_ERROR(quantize(x, {4, 3}, Rounding::nearest, 1), "axis 1");
}
