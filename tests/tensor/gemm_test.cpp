// The product at the sizes where its blocking changes. Small integers make every sum exact, so results must be equal.
// The sums are too large for 16 bits to hold exactly, so rounding twice would show.
#include "support/testing.h"

namespace {

/// The same matrix by rows, by columns, within a wider one, or with no unit stride.
Tensor laid_out(const Tensor& x, int layout) {
  if (layout == 1) return transpose(clone(transpose(x, -1, -2)), -1, -2);
  if (layout == 2) return slice(pad(x, {1, 2}, NAN), -1, 1, -2);
  return layout == 3 ? scattered(x) : x;
}

}  // namespace

TEST_CASE("gemm: every layout, edge and pass") {
  const std::vector<Shape> sizes = {{1, 1, 1},      {5, 3, 15},    {6, 16, 64},   {7, 17, 65},   {13, 2, 130},
                                    {33, 513, 17},  {9, 2051, 70}, {3, 4200, 33}, {1100, 5, 19}, {2, 33, 2100},
                                    {8, 1024, 300}, {1, 300, 40},  {37, 131, 1},  {4, 9, 530}};
  manual_seed(0);
  for (const Device device : test_devices()) {
    for (const Shape& size : sizes) {
      const Tensor a = randint(-31, 32, {size[0], size[1]}, DType::f64);
      const Tensor w = randint(-31, 32, {size[2], size[1]}, DType::f64);
      const Tensor bias = randint(-31, 32, {size[2]}, DType::f64);
      const Tensor exact = sum(unsqueeze(a, 1) * w, -1) + bias;
      for (const DType dtype : {DType::f64, DType::f32, DType::bf16, DType::f16}) {
        for (int layouts = 0; layouts < 16 && has_products(device, dtype); ++layouts) {
          INFO(size, " in ", dtype, " on ", device, ", layouts ", layouts);
          const Tensor y = linear(laid_out(a.to(dtype).to(device), layouts / 4),
                                  laid_out(w.to(dtype).to(device), layouts % 4), bias.to(dtype).to(device));
          CHECK_EQ(sum(y.to(Device::cpu()) != exact.to(dtype)).item(), 0);
        }
      }
    }
  }
}

TEST_CASE("gemm: the same bits for any number of threads") {
  manual_seed(0);
  for (const DType dtype : {DType::f64, DType::f32, DType::bf16, DType::f16}) {
    for (const Shape& size : {Shape{1, 70, 1100, 90}, Shape{1, 500, 64, 10}, Shape{1, 2, 300, 900},
                              Shape{3, 40, 100, 50}, Shape{33, 9, 70, 20}}) {
      const Tensor a = randn({size[0], size[1], size[2]}, dtype);
      const Tensor b = randn({size[0], size[2], size[3]}, dtype);
      auto product = [&](int count) {
        const Threads threads(count);
        return matmul(a, b);
      };
      for (const int count : {2, 3, 4}) CHECK_EQ(sum(product(count) != product(1)).item(), 0);
    }
  }
}

TEST_CASE("gemm: inf and NaN reach their own row and column, and no other") {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    const Tensor a = ones({7, 5}, dtype);
    const Tensor b = ones({5, 18}, dtype);
    a[2][4].fill_(INFINITY);
    b[4][17].fill_(NAN);
    const Tensor y = matmul(a, b);
    CHECK_EQ(sum(isnan(y)).item(), 7);
    CHECK_EQ(sum(isinf(y)).item(), 17);
  }
}

TEST_CASE("gemm: a row, or a column, has the same bits alone and in a batch") {
  manual_seed(0);
  for (const DType dtype : {DType::f64, DType::f32, DType::bf16, DType::f16}) {
    for (const int layout : {0, 1, 3}) {
      const Tensor a = laid_out(randn({20, 1101}, dtype), layout);
      const Tensor b = laid_out(randn({1101, 77}, dtype), layout);
      const Tensor whole = matmul(a, b);
      for (const int64_t count : {1, 2, 3, 4})
        CHECK_EQ(sum(matmul(slice(a, 0, 0, count), b) != slice(whole, 0, 0, count)).item(), 0);
      CHECK_EQ(sum(matmul(a, select(b, 1, 5)) != select(whole, 1, 5)).item(), 0);
    }
  }
}
