// What the op table cannot say of the composed ops, of linalg, and of decoding with a cache.
#include <numbers>
#include <thread>

#include "support/testing.h"

TEST_CASE("functions: einsum's other forms") {
  manual_seed(0);
  const Tensor a = randn({3, 3}, DType::f64), b = randn({2, 3, 4}, DType::f64), v = randn({4}, DType::f64);
  auto check = [](const std::string& equation, const Tensors& operands, const Tensor& expected) {
    INFO(equation);
    const Tensor got = einsum(equation, operands);
    REQUIRE_EQ(got.shape(), expected.shape());
    CHECK_CLOSE(values(got), values(expected), 1e-12, 1e-13);
  };
  check("ii", {a}, sum(diagonal(a)));
  check("ii->i", {a}, diagonal(a));
  check("ji", {a}, transpose(a, 0, 1));
  check("iii", {expand(a, {3, 3, 3})}, sum(diagonal(a)));
  check("i,j", {v, v}, unsqueeze(v, 1) * v);
  check("ij,...jk", {a, b}, matmul(a, b));
  check("...k,...k->...", {b, v}, matmul(b, v));
  check("...k->k", {b}, sum(b, {0, 1}));
  check("k,ij,bjk,->bi", {v, a, b, v[0]}, matmul(matmul(a, b), v) * v[0]);
}

TEST_CASE("functions: products have the right derivatives at zeros, and no overflow on the way") {
  const Tensor x = parameter(tensor({2, 0, 3, 0, 5}, DType::f64));
  CHECK_EQ(values(grad(prod(slice(x, 0, 0, 3)), {x})[0]), Values{0, 6, 0, 0, 0});
  CHECK_EQ(values(grad(sum(cumprod(x, 0)), {x})[0]), Values{1, 8, 0, 0, 0});
  CHECK_EQ(hessian([](const Tensor& t) { return prod(t); }, x)[1][3].item(), 30);
  CHECK_CLOSE(values(prod(tensor({1e30, 1e-30, 1e30, 1e-30}))), Values{1}, 1e-6);
}

TEST_CASE("functions: log2 is exact for powers of two, and lgamma's derivative holds left of zero") {
  for (const DType dtype : {DType::f32, DType::f64}) {
    const Tensor exponents = arange(-120, 120, dtype);
    CHECK_EQ(values(log2(pow(2.0, exponents.to(DType::f64)).to(dtype))), values(exponents));
    CHECK(same(values(log2(tensor({0, -1, INFINITY}, dtype))), {-INFINITY, NAN, INFINITY}));
  }
  const Tensor x = parameter(tensor({1, 0.5, -0.5, 1e6}, DType::f64));
  const double half = -std::numbers::egamma - 2 * std::numbers::ln2;
  CHECK_CLOSE(values(grad(sum(lgamma(x)), {x})[0]), Values{-std::numbers::egamma, half, half + 2, std::log(1e6) - 5e-7},
              1e-13);
}

TEST_CASE("functions: a target of zero costs nothing, even against a logarithm of zero") {
  const Tensor logits = parameter(tensor({0, -INFINITY, 0}, {1, 3})), target = tensor({0.5, 0, 0.5}, {1, 3});
  for (const Tensor& loss :
       {cross_entropy(logits, target) - std::numbers::ln2, kl_div(log_softmax(logits, 1), target)}) {
    CHECK_CLOSE(values(loss), Values{0}, 0, 1e-7);
    CHECK_CLOSE(values(grad(loss, {logits})[0]), Values{0, 0, 0}, 0, 1e-7);
  }
}

TEST_CASE("functions: derivatives of a function have a history only if something wants one, and compile") {
  const Tensor x = tensor({1, 2}), w = parameter(tensor({3, 4}));
  auto with_weights = [&](const Tensor& t) { return square(t) * w; };
  CHECK_FALSE(jacobian([](const Tensor& t) { return square(t); }, x).requires_grad());
  CHECK_EQ(values(grad(sum(jacobian(with_weights, x)), {w})[0]), Values{2, 4});
  CHECK_EQ(values(grad(sum(jvp(with_weights, x, ones({2})).tangent), {w})[0]), Values{2, 4});
  CHECK_EQ(values(hessian([](const Tensor& t) { return sum(t); }, x)), Values{0, 0, 0, 0});
  CHECK_EQ(values(jacobian([&](const Tensor& t) { return t * w; }, w)), Values{3, 0, 0, 4});
  const NoGrad no_grad;
  const auto compiled = compile([&](const Tensor& t) { return jacobian(with_weights, t); });
  CHECK_EQ(values(compiled(x)), Values{6, 0, 0, 16});
  CHECK_FALSE(jvp(with_weights, x, x).value.requires_grad());
}

TEST_CASE("functions: a write through a diagonal arrives, and one to what an index has picked is refused") {
  const Tensor x = zeros({2, 2});
  diagonal(x) += 1;
  CHECK_EQ(values(x), Values{1, 0, 0, 1});
  CHECK_ERROR(x[x > 0] += 1, "+=", "copy", "where");
  CHECK_ERROR(x[arange(1)].fill_(0), "fill_", "index_copy_");
  const Tensor copy = x[arange(1)];
  copy[0] += 1;
  CHECK_EQ(values(copy), Values{2, 1});
  CHECK_ERROR(compile([](const Tensor& t) { return t[t > 0]; })(x), "mask", "where");
  CHECK_EQ(randn_like(x.to(DType::bf16)).dtype(), DType::bf16);
  CHECK_ERROR(rand_like(arange(2)), "rand_like", "floating");
}

TEST_CASE("linalg: is never narrowed, passes NaN on, and survives equal eigenvalues") {
  const Tensor a = parameter(2 * eye(40));
  {
    const amp::Autocast scope({.level = amp::Level::O2, .promote = false});
    CHECK_EQ(linalg::inv(a.to(DType::f16)).dtype(), DType::f32);
    CHECK_EQ(values(linalg::solve(a, full({40}, 1 + 0x1p-20))), Values(40, 0.5 + 0x1p-21));
  }
  CHECK_EQ(values(grad(sum(linalg::eigh(a).eigenvalues) + sum(linalg::svd(a).s), {a})[0]), values(a));
  const Tensor spoiled = a * full({}, NAN);
  for (const Tensor& result :
       {linalg::cholesky(spoiled), linalg::inv(spoiled), linalg::svd(spoiled).s, linalg::eigh(spoiled).eigenvalues})
    CHECK(std::isnan(values(result).back()));
  const auto [signs, logarithms] = linalg::slogdet(tensor({0, 2, 1, 0, 1, 1, 1, 1}, {2, 2, 2}, DType::f64));
  CHECK_EQ(values(signs), Values{-1, 0});
  CHECK_EQ(values(logarithms), Values{std::numbers::ln2, -INFINITY});
  CHECK_EQ(values(linalg::solve_triangular(tensor({0, 9, 2, 0}, {2, 2}), ones({2}), {.unitriangular = true})),
           Values{1, -1});
  for (const Device device : test_devices()) {
    const auto compiled = compile([](const Tensor& t) { return linalg::inv(t); });
    if (device.is_cuda()) {
      CHECK_ERROR(compiled(eye(2, {}, device)), "linalg::inv", "through the host");
    } else {
      CHECK_EQ(values(compiled(2 * eye(2))), Values{0.5, 0, 0, 0.5});
      CHECK_ERROR(compiled(zeros({2, 2})), "linalg::inv", "singular");
    }
  }
}

TEST_CASE("decoding: index_copy_ writes in place, in every dtype and layout, and checks its index first") {
  for (const Device device : test_devices()) {
    auto indices = [&](const Values& list) { return tensor(list, DType::i64).to(device); };
    for (const DType dtype : {DType::f64, DType::f32, DType::bf16, DType::u8}) {
      for (const Tensor& x : {zeros({2, 3}, dtype, device), scattered(zeros({2, 3}, dtype, device))}) {
        index_copy_(x, 1, indices({2, 0}), tensor({1, 2, 3, 4}, {2, 2}, dtype, device));
        CHECK_EQ(values(x), Values{2, 0, 1, 4, 0, 3});
        index_copy_(x, 0, indices({1, 0}), x);
        CHECK_EQ(values(x), Values{4, 0, 3, 2, 0, 1});
      }
    }
    const Tensor x = zeros({3}, {}, device), two = ones({2}, {}, device);
    CHECK_ERROR(values(index_copy_(x, 0, indices({0, 3}), two)), "index_copy_", "index 3");
    if (!device.is_cuda()) CHECK_EQ(values(x), Values{0, 0, 0});
    CHECK_ERROR(values(index_copy_(x, 0, indices({1, 1}), two)), "index_copy_", "repeat", "1");
    CHECK_ERROR(index_copy_(x, 0, indices({1}), two), "index_copy_", "source of [1]");
    CHECK_ERROR(index_copy_(x, 0, indices({0, 1}), parameter(two)), "index_copy_", "NoGrad");
  }
}

TEST_CASE("decoding: a step with a cache and a draw is one program, which gives what the whole sequence does") {
  for (const Device device : test_devices()) {
    manual_seed(0);
    const Tensor q = randn({4, 6, 8}, {}, device), k = randn({2, 6, 8}, {}, device), places = arange(6, {}, device);
    const Tensor whole = attention(rotary(q, places), rotary(k, places), k, {.causal = true});
    const Tensor keys = full({2, 9, 8}, NAN, {}, device), cached = zeros({2, 9, 8}, {}, device);
    auto step = [&](const Tensor& position) {
      const Tensor key = index_select(k, 1, position);
      index_copy_(keys, 1, position, rotary(key, position));
      index_copy_(cached, 1, position, key);
      const Tensor mask = where(arange(9, {}, device) <= position, zeros({}, {}, device), -INFINITY);
      const Tensor y = attention(rotary(index_select(q, 1, position), position), keys, cached, {.mask = mask});
      return std::pair(y, multinomial(softmax(flatten(y), 0), 1));
    };
    const auto compiled = compile(step);
    for (int64_t t = 0; t < 6; ++t) {
      manual_seed(t);
      const auto [y, token] = compiled(slice(places, 0, t, t + 1) + 0);
      CHECK_CLOSE(values(y), values(slice(whole, 1, t, t + 1)), 1e-5, 1e-6);
      manual_seed(t);
      CHECK_EQ(values(token), values(step(slice(places, 0, t, t + 1)).second));
    }
    CHECK_EQ(compiled.recordings(), 1);
    const auto draw = compile([](const Tensor& weights) { return multinomial(weights, 1); });
    CHECK_ERROR(values(draw(full({2}, -3, {}, device))), "multinomial", "-3");
    CHECK_ERROR(values(draw(zeros({2}, {}, device))), "multinomial", "too few");
  }
}

TEST_CASE("decoding: an added mask that wants no gradient stays on the fused kernels") {
  for (const Device device : test_devices("bf16-mixed")) {
    manual_seed(0);
    const Tensor q = parameter(randn({2, 40, 8}, DType::bf16, device)),
                 k = parameter(randn({1, 70, 8}, DType::bf16, device));
    const Tensor mask = where(rand({40, 70}, {}, device) < 0.3, -INFINITY, randn({40, 70}, {}, device));
    mask[3].fill_(finfo(DType::f32).min);  // such a row sees all keys alike
    auto gradients = [&](const Tensor& added) {
      return grad(sum(square(attention(q, k, k, {.causal = true, .mask = added, .align = Align::end}))), {q, k});
    };
    const Values composed = values(gradients(parameter(mask)));
    const Profile profile;
    CHECK_CLOSE(values(gradients(mask)), composed, 0.02, 0.03);
    CHECK(std::ranges::none_of(profile.rows(), [](const auto& row) { return row.name.starts_with("softmax"); }));
  }
}

TEST_CASE("decoding: fewer causal queries than keys warn once, unless they are aligned") {
  const Warnings warnings;
  const Tensor q = ones({1, 2}), k = ones({3, 2});
  for (const Align align : {Align::start, Align::end}) attention(q, k, k, {.causal = true, .align = align});
  CHECK(warnings.seen.empty());
  std::thread([&] {  // whichever tests have run before, this thread has had no warning
    for (int i = 0; i < 2; ++i) attention(q, k, k, {.causal = true});
  })
      .join();
  REQUIRE_EQ(warnings.seen.size(), 1);
  CHECK_NE(warnings.seen[0].find("Align::end"), std::string::npos);
}

TEST_CASE("functions: a derivative that cannot be had is never just zero") {
  const Tensor x = tensor({1, 2}), flip_two = tensor({0, 1, 1, 0}, {2, 2});
  const Warnings warnings;
  jacobian([](const Tensor& v) { return square(v.detach()); }, x);
  CHECK_EQ(values(hessian([](const Tensor& v) { return sum(v); }, x)), Values(4, 0));
  CHECK_EQ(warnings.seen.size(), 1);
  const Function opaque{.name = "opaque",
                        .forward = [](FunctionContext&, const Tensors& in) { return 2 * in[0]; },
                        .backward = [](const FunctionContext&, const Tensor& g) { return Tensors{2 * g.detach()}; }};
  CHECK_ERROR(jvp([&](const Tensor& v) { return opaque({v}); }, x, x), "jvp", "not differentiable");

  // At equal eigenvalues, the second derivative is 4, which these formulas cannot find.
  auto of_eigh = [&](const Tensor& t) { return sum(square(linalg::eigh(eye(2) + t * flip_two).eigenvalues)); };
  auto of_svd = [&](const Tensor& t) { return sum(square(linalg::svd(eye(2) + t * flip_two).s)); };
  CHECK_FALSE(std::isfinite(hessian(of_eigh, zeros({})).item()));
  CHECK_FALSE(std::isfinite(hessian(of_svd, zeros({})).item()));
  CHECK_CLOSE(values(hessian(of_eigh, full({}, 0.25))), {4}, 1e-5);
  CHECK_ERROR(rotary(ones({2, 2, 3, 4}), zeros({2, 3}, DType::i64)), "i64[2, 3]", "batch or for the heads");
}
