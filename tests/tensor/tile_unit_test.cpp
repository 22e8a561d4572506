// The product on a tile unit, through a plain stand-in, so that a CPU without AMX tests all but its instructions.
#include "cpu/tile_unit.h"

#include <atomic>

#include "support/testing.h"

namespace {

using detail::cpu::TileUnit;

std::atomic<int> products{0}, unconfigured{0};
thread_local bool is_acquired = false;

/// As on the hardware, the even and the odd products of a step are summed apart, and then added to the total.
void multiply_plainly(const void* a, int64_t a_stride, const void* b, int64_t steps, float* sums) {
  ++products;
  unconfigured += is_acquired ? 0 : 1;
  const auto *left = static_cast<const std::uint32_t*>(a), *right = static_cast<const std::uint32_t*>(b);
  for (int64_t at = 0; at < TileUnit::side * TileUnit::side; ++at) {
    sums[at] = 0;
    for (int64_t step = 0; step < steps; ++step) {
      float even = 0, odd = 0;
      for (int64_t k = step * TileUnit::step; k < (step + 1) * TileUnit::step; ++k) {
        const std::uint32_t x = left[at / TileUnit::side * a_stride + k],
                            y = right[k * TileUnit::side + at % TileUnit::side];
        even += __builtin_bit_cast(float, x << 16) * __builtin_bit_cast(float, y << 16);
        odd += __builtin_bit_cast(float, x & 0xffff0000) * __builtin_bit_cast(float, y & 0xffff0000);
      }
      sums[at] += even + odd;
    }
  }
}

constexpr TileUnit stand_in{"the stand-in", [] { is_acquired = true; }, [] { is_acquired = false; }, multiply_plainly};

struct Using {
  explicit Using(const TileUnit& unit) { detail::cpu::use_tile_unit(&unit); }
  ~Using() { detail::cpu::use_tile_unit(nullptr); }
};

Tensor small_integers(const Shape& shape) { return randint(-31, 32, shape, DType::f64); }

}  // namespace

TEST_CASE("tile unit: products and convolutions are exact at every edge") {
  const Using unit(stand_in);
  manual_seed(0);
  // The last two have whole tiles, whose rows are read where they lie.
  for (const Shape& size : {Shape{1, 32, 1}, Shape{33, 35, 31}, Shape{5, 2051, 34}, Shape{70, 64, 97},
                            Shape{64, 96, 40}, Shape{32, 2080, 3}}) {
    const Tensor a = small_integers({size[0], size[1]}), w = small_integers({size[2], size[1]}),
                 bias = small_integers({size[2]});
    for (int layouts = 0; layouts < 4; ++layouts) {
      auto narrow = [](const Tensor& x, bool by_columns) {
        return by_columns ? transpose(clone(transpose(x, 0, 1)).to(DType::bf16), 0, 1) : x.to(DType::bf16);
      };
      INFO(size, ", layouts ", layouts);
      products = 0;
      const Tensor y = linear(narrow(a, layouts / 2 == 1), narrow(w, layouts % 2 == 1), bias.to(DType::bf16));
      CHECK_GT(products, 0);
      CHECK_EQ(sum(y != linear(a, w, bias).to(DType::bf16)).item(), 0);
    }
  }

  const Tensor x = small_integers({2, 7, 6, 5}), w = small_integers({35, 7, 3, 3}),
               seed = small_integers({2, 35, 6, 5});
  auto convolve = [&](DType dtype) {
    const Tensors in{parameter(x.to(dtype)), parameter(w.to(dtype))};
    const Tensor y = conv2d(in[0], in[1], {}, {.padding = 1});
    const Tensors gradients = grad(y, in, {.seed = seed.to(dtype)});
    return values({y.to(DType::bf16), gradients[0].to(DType::bf16), gradients[1].to(DType::bf16)});
  };
  CHECK(convolve(DType::bf16) == convolve(DType::f64));
  CHECK_EQ(unconfigured, 0);
}

TEST_CASE("tile unit: neither the threads nor the padding change a bit") {
  const Using unit(stand_in);
  const Tensor a = randn({70, 130}, DType::bf16), b = randn({130, 90}, DType::bf16);
  a[2][129].fill_(INFINITY);
  auto product = [&](int count) {
    const Threads threads(count);
    return matmul(a, b);
  };
  CHECK_EQ(sum(!isfinite(product(1))).item(), 90);
  for (const int count : {2, 3}) CHECK(same(values(product(count)), values(product(1))));
}

TEST_CASE("tile unit: one that gets the check wrong warns and steps aside") {
  static constexpr TileUnit faulty{"the faulty unit", [] {}, [] {},
                                   [](const void* a, int64_t stride, const void* b, int64_t steps, float* sums) {
                                     multiply_plainly(a, stride, b, steps - 1, sums);
                                   }};
  const Warnings warnings;
  const Using unit(faulty);
  REQUIRE_EQ(warnings.seen.size(), 1);
  CHECK_NE(warnings.seen[0].find("the faulty unit"), std::string::npos);
  products = unconfigured = 0;
  CHECK_EQ(values(matmul(ones({1, 64}, DType::bf16), ones({64, 1}, DType::bf16))), Values{64});
  CHECK_EQ(products, 0);
}
