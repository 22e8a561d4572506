#include "support/testing.h"

TEST_CASE("host memory: is shared both ways, with strides and an owner") {
  auto memory = std::make_shared<std::vector<float>>(std::vector<float>{0, 1, 2, 3, 4, 5, 6});
  const std::weak_ptr<void> alive = memory;
  float* data = memory->data();
  Tensor x = from_blob(data + 1, {2, 2}, {.strides = {1, 3}, .owner = std::move(memory)});
  CHECK_CLOSE(values(x), {1, 4, 2, 5}, 0);
  x[1] += 10;
  CHECK_EQ(data[5], 15);
  CHECK_EQ(x[1].data_ptr<const float>(), data + 2);
  from_blob(data + 1, {6}).copy_(from_blob(data, {6}));  // two wraps of one block
  CHECK_CLOSE(values(from_blob(data, {7})), {0, 0, 1, 12, 3, 4, 15}, 0);
  CHECK_ERROR(from_blob(data, {3, 3}, {.strides = {1, 1}}).fill_(0), "share memory");
  x = {};
  CHECK(alive.expired());
}

TEST_CASE("host memory: is never cached, or taken over as a gradient") {
  float own[] = {1, 1};
  const Tensor wrapped = from_blob(own, {1, 2}).requires_grad_();
  const Tensor exposed = parameter(ones({1, 2}));
  const amp::Autocast autocast({});
  auto both = [&] { return concat({linear(ones({2}), wrapped), linear(ones({2}), exposed)}); };
  const auto compiled = compile(both);
  CHECK_CLOSE(values({both(), compiled()}), {2, 2, 2, 2}, 0);
  own[0] = exposed.data_ptr<float>()[0] = 5;
  CHECK_CLOSE(values({both(), compiled()}), {6, 6, 6, 6}, 0);

  const Function lends{.forward = [](auto&, const Tensors& x) { return x[0]; },
                       .backward =
                           [&](auto&, auto&) {
                             return Tensors{from_blob(own, {1, 2})};
                           }};
  sum(lends({exposed}) + lends({exposed})).backward();
  CHECK_CLOSE(values({exposed.grad(), wrapped}), {10, 2, 5, 1}, 0);
}

TEST_CASE("host memory: an optimizer trains it in place") {
  double own[] = {1, 7, 2, 7};
  const Tensor w = from_blob(own, {2}, {.strides = {2}}).requires_grad_();
  optim::SGD sgd({w}, {.lr = 0.25});
  amp::Precision("fp64").step(sgd, [&] { return sum(square(w)); });
  CHECK_CLOSE(Values(own, own + 4), {0.5, 7, 1, 7}, 0);
  const Warnings warnings;
  amp::Precision("fp32").setup({w});
  CHECK_EQ(warnings.seen.size(), 1);
}

TEST_CASE("host memory: bad input") {
  float data[4] = {};
  CHECK_ERROR(from_blob(data, {2, 2}, {.strides = {1}}), "from_blob", "[2, 2]", "[1]");
  CHECK_ERROR(from_blob(data, {2}, {.strides = {-1}}), "negative");
  CHECK_ERROR(from_blob(nullptr, {2}, DType::f32), "null");
  CHECK_ERROR(from_blob(reinterpret_cast<char*>(data) + 1, {2}, DType::f32), "multiple of 4");
  CHECK_ERROR(ones({2}).data_ptr<double>(), "f64", "f32[2]");
  CHECK_EQ(from_blob(nullptr, {0, 2}, DType::f32).numel(), 0);
}
