#include "support/testing.h"

// `=` only rebinds a named handle, so `t[0] = v` and `w.grad() = g` do not compile.
static_assert(std::is_assignable_v<Tensor&, Tensor> && !std::is_assignable_v<Tensor, Tensor>);
static_assert(!std::is_assignable_v<Tensor, double> && !std::is_assignable_v<Tensor&, double>);

// Neither `max(x, 0.5)` nor `sum(x, true)` is taken for an axis.
static_assert(std::is_convertible_v<std::size_t, Axes> && !std::is_convertible_v<double, Axes> &&
              !std::is_convertible_v<bool, Axes>);

TEST_CASE("tensor: a shape is indexed from either end, and no further") {
  const Shape shape = zeros({4, 5, 6}).shape();
  CHECK_EQ(Shape{shape[-1], shape[-3], shape[1]}, Shape{6, 4, 5});
  CHECK_ERROR(shape[3], "no axis 3", "[4, 5, 6]");
  CHECK_ERROR(shape[-4], "no axis -4");
}

TEST_CASE("tensor: creation") {
  CHECK_EQ(tensor({1, 2, 3, 4, 5, 6}, {2, 3}).shape(), std::vector<int64_t>{2, 3});
  CHECK_EQ(tensor({7}, {}).dim(), 0);
  CHECK_EQ(values(eye(2)), Values{1, 0, 0, 1});
  CHECK_EQ(eye(0).numel(), 0);
  CHECK_EQ(arange(3).dtype(), DType::i64);
  CHECK_EQ(arange(3.0).dtype(), DType::f32);
  CHECK_EQ(values(arange(5, 0, -2)), Values{5, 3, 1});
  CHECK_EQ(values(arange(0, 1, 0.25)), Values{0, 0.25, 0.5, 0.75});
  CHECK_EQ(values(linspace(0, 1, 5)), Values{0, 0.25, 0.5, 0.75, 1});
  CHECK_EQ(values(linspace(2, 9, 1)), Values{2});
  const std::vector<int64_t> large = {INT64_MAX, INT64_MIN + 1};
  CHECK_EQ((from_vector(large, {2}) * 1).to_vector<int64_t>(), large);

  CHECK_ERROR(tensor({1, 2, 3}, {2, 2}), "tensor", "[2, 2]", "got 3");
  CHECK_ERROR(tensor({1.5}, DType::i64), "i64", "1.5");
  CHECK_ERROR(full({1}, 256, DType::u8), "full", "256");
  CHECK_ERROR(full({}, 0x1p53 + 1, DType::i64), "2^53");
  CHECK_ERROR(arange(0, 1, 0), "arange", "steps of 0");
  CHECK_ERROR(arange(3, 1), "arange");
  CHECK_ERROR(ones({2}).item(), "item", "f32[2]");
  CHECK_ERROR(parameter(arange(2)), "parameter", "i64[2]");
  CHECK_ERROR(Tensor().shape(), "undefined");
}

TEST_CASE("tensor: the default dtype") {
  set_default_dtype(DType::f64);
  const Tensors made = {zeros({1}), randn({1}), tensor({1}), arange(2) / 2, nn::Linear(1, 1).weight()};
  set_default_dtype(DType::f32);
  for (const Tensor& tensor : made) CHECK_EQ(tensor.dtype(), DType::f64);
  CHECK_ERROR(set_default_dtype(DType::i32), "i32");
}

TEST_CASE("tensor: promotion") {
  using enum DType;
  const std::vector<std::array<DType, 3>> rules = {{f16, bf16, f32},      {f16, f32, f32},     {f32, f64, f64},
                                                   {i64, f16, f16},       {u8, i32, i32},      {boolean, u8, u8},
                                                   {f8e4m3, f8e5m2, f32}, {f8e4m3, bf16, bf16}};
  for (const auto& [a, b, result] : rules) {
    CHECK_EQ((ones({2}, a) + ones({}, b)).dtype(), result);
    CHECK_EQ(concat({ones({1}, b), ones({1}, a)}).dtype(), result);
  }
  CHECK_EQ((ones({1}, f16) * 1e10).dtype(), f16);
  CHECK_EQ((full({}, 0x1p-14, f16) * 1e6).item(), 61.03125);  // the scalar is not rounded to f16, where it is inf
  CHECK_EQ((ones({1}, i32) * 2).dtype(), i32);
  CHECK_EQ(values(arange(2) * 0.5), Values{0, 0.5});
  CHECK_EQ(values((arange(2) > 0) + 1), Values{1, 2});
  CHECK_EQ((full({}, 0x1p24 + 1, i64) > 0x1p24).item(), 1);
  CHECK_EQ(where(arange(2) > 0, 1.0, 0.0).dtype(), f32);
  CHECK_EQ(values({full({}, 0.1, f16) == 0.1, clamp(ones({}, bf16), 0, 0.1) <= 0.1, ones({}, f8e4m3) < 1e6}),
           Values{1, 1, 1});
  CHECK_ERROR(ones({1}, u8) + 300, "add", "u8", "300");
  CHECK_ERROR(arange(2) + INT64_MAX, "2^53");
  CHECK_ERROR(where(ones({1}), 1, 0), "boolean");
}

TEST_CASE("tensor: views share their numbers, and reshape copies only when it must") {
  const Tensor x = reshape(arange(24.0), {2, 3, 4});
  auto shares = [&](const Tensor& view) {
    const double before = sum(x).item();
    view += 1;
    return sum(x).item() != before;
  };
  CHECK(shares(x[1]));
  CHECK(shares(reshape(slice(x, 2, 0, 4, 2), {12})));
  CHECK(shares(reshape(permute(x, {2, 0, 1}), {2, 2, 6, 1})));
  CHECK_FALSE(shares(reshape(transpose(x, 0, 1), {6, 4})));
  CHECK_FALSE(shares(clone(x)));
  CHECK_FALSE(shares(parameter(x).detach()));
}

TEST_CASE("tensor: reshaping any view keeps its row-major order") {
  manual_seed(0);
  const std::vector<Shape> shapes = {{24}, {2, 12}, {4, 6}, {6, 4}, {2, 3, 4}, {3, 1, 8}, {2, 2, 3, 2}, {1, 8, 3}};
  for (const Shape& from : shapes) {
    for (int trial = 0; trial < 8; ++trial) {
      const Tensor base = rand(from);
      const Tensor view = permute(trial % 2 == 0 ? base : scattered(base), randperm(base.dim()).to_vector<int64_t>());
      for (const Shape& to : shapes) CHECK_EQ(values(reshape(view, to)), values(view));
    }
  }
}

TEST_CASE("tensor: writes in place") {
  const Tensor x = tensor({1, 2, 3, 4}, {2, 2});
  x += transpose(x, 0, 1);  // reads what it overwrites
  CHECK_EQ(values(x), Values{2, 5, 5, 8});
  x[0] *= 2;
  x -= tensor({1, 2}, DType::f64);
  x /= 2;
  CHECK_EQ(values(x), Values{1.5, 4, 2, 3});
  select(x, 1, 0).fill_(0);
  x[1].copy_(full({}, 7, DType::i32));
  CHECK_EQ(values(x), Values{0, 4, 7, 7});

  const Tensor line = arange(2000.0);
  slice(line, 0, 1).copy_(slice(line, 0, 0, -1));
  CHECK_EQ(line[-1].item(), 1998);

  CHECK_ERROR(x += ones({3}), "+=", "f32[3]", "f32[2, 2]");
  CHECK_ERROR(x[0] += x, "does not broadcast");
  CHECK_ERROR(expand(ones({1}), {3}).fill_(0), "share memory");
  CHECK_ERROR(arange(2) /= 2, "/=", "i64[2]");
  CHECK_ERROR(arange(2) *= 0.5, "f32");
  CHECK_ERROR(parameter(x) += 1, "NoGrad");
  CHECK_ERROR(x += parameter(x), "a = a + b");
  CHECK_EQ(values(x), Values{0, 4, 7, 7});
}

TEST_CASE("tensor: printing") {
  CHECK_EQ(to_string(tensor({1, -2.5, 3, NAN}, {2, 2})), "tensor([[   1, -2.5],\n        [   3,  nan]], f32[2, 2])");
  CHECK_EQ(to_string(parameter(full({}, 0.1, DType::f16))), "tensor(0.099976, f16[], requires_grad)");
  CHECK_EQ(to_string(exp(parameter(zeros({1})))), "tensor([1], f32[1], from exp)");
  CHECK_EQ(to_string(arange(2) > 0), "tensor([false,  true], boolean[2])");
  CHECK_EQ(to_string(arange(5000)), "tensor([   0,    1,    2, ..., 4997, 4998, 4999], i64[5000])");
  CHECK_EQ(to_string(zeros({2, 0})), "tensor([], f32[2, 0])");
  CHECK_EQ(to_string(tensor({0.1, 1 + 0x1p-23})), "tensor([      0.1, 1.0000001], f32[2])");
  CHECK_EQ(to_string(Tensor()), "tensor(undefined)");
}
