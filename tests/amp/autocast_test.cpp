#include <thread>

#include "autograd/op_table.h"
#include "autograd/policy/op_scope.h"

using amp::Level;
using enum DType;

namespace {

/// The dtypes of an allowed op, two denied ones and two others, on 16-bit, f32 and mixed inputs.
std::vector<DType> probe() {
  const Tensor wide = ones({1});
  const Tensor narrow = ones({1}, f16);
  return {matmul(wide, wide).dtype(), sum(narrow).dtype(), softmax(narrow, 0).dtype(), tanh(narrow).dtype(),
          (narrow + wide).dtype()};
}

std::vector<DType> probe(const amp::AutocastOptions& options) {
  const amp::Autocast autocast(options);
  return probe();
}

}  // namespace

TEST_CASE("autocast: levels and lists") {
  CHECK_EQ(probe({.level = Level::O0}), std::vector{f32, f16, f16, f16, f32});
  CHECK_EQ(probe({.level = Level::OD}), std::vector{f16, f32, f32, f32, f32});
  CHECK_EQ(probe({.level = Level::O1}), std::vector{f16, f32, f32, f16, f32});
  CHECK_EQ(probe({.level = Level::O2}), std::vector{f16, f32, f16, f16, f32});
  CHECK_EQ(probe({.level = Level::O2, .promote = false}), std::vector{f16, f32, f16, f16, f16});
  CHECK_EQ(probe({.dtype = bf16}), std::vector{bf16, f32, f32, f16, f32});
  CHECK_EQ(probe({.allow = {"softmax", "add"}, .deny = {"tanh", "matmul"}}), std::vector{f32, f32, f16, f32, f16});

  CHECK_ERROR(amp::Autocast({.dtype = f32}), "f16 or bf16", "f32");
  CHECK_ERROR(amp::Autocast({.allow = {"sofmax"}}), "\"sofmax\"", "softmax");
  CHECK_ERROR(amp::Autocast({.allow = {"exp"}, .deny = {"exp"}}), "\"exp\"", "both");
}

TEST_CASE("autocast: every op follows its class, and any can be moved") {
  const std::string denied =
      " exp expm1 log log1p pow square reciprocal rsqrt softplus sum mean var norm cumsum logsumexp softmax log_softmax"
      " layer_norm rms_norm mse_loss l1_loss cross_entropy binary_cross_entropy_with_logits"
      " sinh cosh tan asin acos log2 lgamma prod cumprod log_sigmoid huber_loss kl_div group_norm ";
  const std::vector<std::string_view> known = detail::op_names();
  for (const OpRow& row : op_table()) {
    if (row.gives == Gives::boolean || row.gives == Gives::index) continue;
    const std::string name = row.name.substr(0, row.name.find(' '));
    auto result = [&](DType dtype, const amp::AutocastOptions& options) {
      Tensors x;
      for (const Input& input : row.cases[0])
        x.push_back(input.below > 0 ? zeros(input.shape, i64) : ones(input.shape, dtype));
      const amp::Autocast autocast(options);
      return row.op(x).dtype();
    };
    INFO(row.name);
    const bool is_denied = denied.find(" " + name + " ") != std::string::npos || row.name == "div of a scalar";
    CHECK_EQ(result(f16, {}), is_denied ? f32 : f16);
    CHECK_EQ(result(f32, {}),
             std::string(" matmul linear conv1d conv2d conv_transpose2d attention einsum ").find(" " + name + " ") !=
                     std::string::npos
                 ? f16
                 : f32);
    CHECK_EQ(result(f64, {}), f64);
    if (std::ranges::count(known, name) == 0) continue;
    CHECK_EQ(result(f32, {.allow = {name}}), f16);
    CHECK_EQ(result(f16, {.deny = {name}}), f32);
  }
}

TEST_CASE("autocast: leaves integers and explicit casts alone, and linear is one op") {
  const amp::Autocast autocast({.level = Level::OD});
  CHECK_EQ(sum(arange(3) * 2).dtype(), i64);
  CHECK_EQ(ones({1}).to(bf16).dtype(), bf16);
  CHECK_EQ(linear(ones({2}), ones({3, 2}), ones({3})).dtype(), f16);
  CHECK_EQ((matmul(ones({2}), ones({2, 3})) + ones({3})).dtype(), f32);
}

TEST_CASE("autocast: scopes nest, restore under an exception, and are per thread") {
  const std::vector<DType> plain = probe();
  {
    const amp::Autocast outer({.deny = {"tanh"}});
    CHECK_EQ(probe({}), std::vector{f16, f32, f32, f16, f32});
    CHECK_EQ(probe({.enabled = false}), plain);
    CHECK_THROWS([] {
      const amp::Autocast inner({.dtype = bf16});
      matmul(ones({2}), ones({3}));
    }());
    CHECK_EQ(to_string(amp::autocast_state()), "autocast f16 O1; deny tanh");
    {
      const auto context = amp::Precision("fp32").forward_context();
      CHECK_EQ(probe(), plain);
    }
    std::vector<DType> fresh;
    std::vector<DType> handed;
    std::thread([&, state = amp::autocast_state()] {
      fresh = probe();
      const amp::Autocast same(state);
      handed = probe();
    }).join();
    CHECK_EQ(fresh, plain);
    CHECK_EQ(handed, probe());
  }
  CHECK_FALSE(amp::autocast_state().options().enabled);
}

TEST_CASE("autocast: one scope around three SGD steps sees each new weight") {
  const Tensor w = parameter(ones({1, 1}));
  optim::SGD sgd({w}, {.lr = 0.25});
  const amp::Autocast autocast({.dtype = bf16});
  Values losses;
  for (int i = 0; i < 3; ++i) losses.push_back(sgd.step([&] { return sum(square(matmul(w, ones({1, 1})))); }).item());
  CHECK_EQ(losses, Values{1, 0.25, 0.0625});
}

TEST_CASE("autocast: a weight used 1000 times is cast once, and gets the gradient 1000") {
  const Tensor w = parameter(ones({1, 1}));
  const Tensor x = ones({1, 1}, bf16).requires_grad_();
  const amp::Autocast autocast({.dtype = bf16});
  Tensor total = zeros({});
  for (int i = 0; i < 1000; ++i) total = total + sum(matmul(x, i % 2 == 0 ? w : transpose(w, 0, 1)));
  const auto& copy = detail::array_of(w).storage()->cast.copy;
  CHECK_EQ(copy.use_count(), 1001);
  total.backward();
  CHECK_EQ(w.grad().item(), 1000);
  CHECK_EQ(copy.use_count(), 1);
}

TEST_CASE("autocast: a weight first used under NoGrad still gets its gradient") {
  const Tensor w = parameter(ones({1, 1}));
  const amp::Autocast autocast({});
  {
    const NoGrad no_grad;
    matmul(w, w);
  }
  matmul(full({1, 1}, 3), w).backward();
  CHECK_EQ(w.grad().item(), 3);
}

TEST_CASE("autocast: an f32 weight's gradient never passes through 16 bits") {
  const Tensor x = full({70001, 1}, 1);
  const Tensor w = parameter(ones({1, 1}));
  const Tensor v = parameter(ones({1}));
  const Tensor b = parameter(zeros({1}));
  const amp::Autocast autocast({});
  CHECK_EQ(values(grad(sum(linear(x, w, b)) + sum(matmul(x, v)), {w, b, v})), Values(3, 70001));
}

TEST_CASE("autocast: each graph keeps its own precision, whichever thread walks it") {
  auto forward = [](DType dtype, Tensor& w) {
    manual_seed(0);
    w = parameter(randn({5, 5}));
    const amp::Autocast autocast({.dtype = dtype});
    return sum(matmul(tanh(matmul(randn({3, 5}), w)), w));
  };
  Tensor weights[2];
  Tensor losses[2];
  std::thread first([&] { losses[0] = forward(bf16, weights[0]); });
  std::thread second([&] { losses[1] = forward(f16, weights[1]); });
  first.join();
  second.join();
  std::thread([&] {
    const amp::Fp64 other;
    for (const Tensor& loss : losses) loss.backward();
  }).join();

  for (const int i : {0, 1}) {
    Tensor w;
    forward(i == 0 ? bf16 : f16, w).backward();
    CHECK_EQ(values(weights[i].grad()), values(w.grad()));
  }
  CHECK_NE(values(weights[0].grad()), values(weights[1].grad()));
}

TEST_CASE("fp64 mode: widens floats, leaves integers, and restores the default dtype") {
  const Tensor third = full({}, 3);
  {
    const amp::Fp64 fp64;
    CHECK_EQ((1 / third).item(), 1.0 / 3);
    CHECK_EQ(std::vector{zeros({}).dtype(), parameter(third).dtype()}, std::vector(2, f64));
    CHECK_EQ(values({full_like(third, 0.1), pad(unsqueeze(third, 0), {1, 0}, 0.1)}), Values{0.1, 0.1, 3});
    CHECK_EQ((arange(2) + 1).dtype(), i64);
    CHECK_EQ(probe({}), std::vector(5, f64));
    CHECK(amp::autocast_state().is_fp64());
  }
  CHECK_EQ(default_dtype(), f32);
}

TEST_CASE("autocast: a number over a tensor has the range of f32") {
  const Tensor tiny = full({2}, 0x1p-20, f16);
  const amp::Autocast scope({});
  CHECK_EQ(values(1 / tiny), Values(2, 0x1p20));
  CHECK_EQ((tiny / 2).dtype(), f16);
  CHECK_EQ((tiny / tiny).dtype(), f16);
}
