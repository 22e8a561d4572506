#include "autograd/tape.h"

#include "support/testing.h"

TEST_CASE("tape: gradients add up over uses and over calls") {
  const Tensor x = parameter(tensor({1, 2}));
  const Tensor y = x * x;
  sum(y * y + y).backward();
  CHECK_EQ(values(x.grad()), Values{6, 36});
  sum(x).backward();
  CHECK_EQ(values(x.grad()), Values{7, 37});
  CHECK_FALSE(y.grad().defined());
  x.zero_grad();
  CHECK_FALSE(x.grad().defined());
}

TEST_CASE("tape: stored gradients share memory with nothing") {
  const Tensor a = parameter(ones({2}));
  const Tensor b = parameter(ones({2}));
  const Tensor seed = tensor({1, 2});
  (a + b + a).backward(seed);
  b.grad() *= 10;
  CHECK_EQ(values({a.grad(), b.grad(), seed}), Values{2, 4, 10, 20, 1, 2});

  const Tensors grads = grad(sum(a + b), {a, b});
  grads[0] *= 10;
  CHECK_EQ(values(grads), Values{10, 10, 1, 1});
  const Tensors twice = grad(sum(a * 2), {a, a});
  twice[0] *= 10;
  CHECK_EQ(values(twice), Values{20, 20, 2, 2});
}

TEST_CASE("tape: any order") {
  const Tensor t = parameter(full({}, 0.5, DType::f64));
  Tensor derivative = exp(2 * t) + pow(t, 3.0);
  for (int order = 0; order < 5; ++order) derivative = grad(derivative, {t}, {.create_graph = true})[0];
  CHECK_CLOSE(values(derivative), {32 * std::exp(1)}, 1e-14);
  CHECK_FALSE(t.grad().defined());

  pow(t, 3.0).backward({.create_graph = true});
  CHECK_EQ(grad(t.grad(), {t})[0].item(), 3);
}

TEST_CASE("tape: seeds, retained graphs and retained gradients") {
  const Tensor x = parameter(tensor({1, 2}));
  const Tensor middle = x * x;
  middle.retain_grad();
  const Tensor y = middle * 3;
  CHECK_ERROR(y.backward(), "backward", "f32[2]", "seed");
  CHECK_ERROR(y.backward(ones({3})), "f32[3]");
  y.backward({.seed = tensor({1, 10}), .retain_graph = true});
  CHECK_EQ(values({middle.grad(), x.grad()}), Values{3, 30, 6, 120});
  CHECK_EQ(values(grad(sum(y), {middle})[0]), Values{3, 3});  // this does not reach the product, so it frees nothing
  sum(y).backward();
  CHECK_ERROR(sum(y).backward(), "mul", "retain_graph");
  CHECK_EQ(values(x.grad()), Values{12, 132});
}

TEST_CASE("tape: unused inputs, NoGrad and detach") {
  const Tensor x = parameter(ones({1}));
  const Tensor unused = parameter(ones({2}));
  CHECK_ERROR(grad(x * x, {x, unused}), "input 1", "allow_unused");
  CHECK_FALSE(grad(x * x, {x, unused}, {.allow_unused = true})[1].defined());
  CHECK_ERROR(grad(x * x, {ones({1})}), "input 0", "parameter");
  CHECK_EQ(grad(x * x.detach(), {x})[0].item(), 1);
  {
    const NoGrad no_grad;
    CHECK_ERROR((x * x).backward(), "no history", "NoGrad");
  }
  CHECK(is_grad_enabled());
  CHECK_ERROR((x * x).requires_grad_(false), "detach");
  CHECK_FALSE((x.requires_grad_(false) * x).requires_grad());
  CHECK_ERROR(unused.set_grad(ones({3})), "set_grad", "f32[3]");
  CHECK_ERROR(unused.set_grad(ones({2}, DType::f64)), "f64");
}

TEST_CASE("tape: a saved value that was overwritten is an error, and changes no gradient") {
  const Tensor x = parameter(ones({2}));
  const Tensor other = parameter(ones({2}));
  const Tensor data = ones({2});
  const Tensor loss = sum(x * data) + sum(other);
  data[0].fill_(5);
  CHECK_ERROR(loss.backward(), "mul", "written in place");
  CHECK_FALSE(other.grad().defined());

  const Tensor doubled = sum(x * 2);  // which needs no value of x
  nn::init::zeros_(x);
  CHECK_EQ(values(grad(doubled, {x})[0]), Values{2, 2});
}

TEST_CASE("tape: entries are freed, also those that saved their own result") {
  const int64_t before = detail::live_entries();
  {
    const Tensor x = parameter(ones({2}));
    const Tensor y = sum(softmax(tanh(exp(x)), 0) * x);
    y.retain_grad();
    y.backward({.create_graph = true});
    CHECK_GT(detail::live_entries(), before);
  }
  CHECK_EQ(detail::live_entries(), before);
}

TEST_CASE("tape: a million ops, with and without backward") {
  const int64_t before = detail::live_entries();
  for (const bool backward : {false, true}) {
    const Tensor x = parameter(ones({}));
    Tensor y = x;
    for (int i = 0; i < 1'000'000; ++i) y = i % 1000 == 0 ? abs(y) : -y;
    if (backward) CHECK_EQ(grad(y, {x})[0].item(), y.item());
  }
  CHECK_EQ(detail::live_entries(), before);
}

TEST_CASE("tape: many uses of a 16-bit tensor are summed in f32") {
  const Tensor x = parameter(ones({}, DType::bf16));
  Tensors uses;
  uses.reserve(1000);
  for (int i = 0; i < 1000; ++i) uses.push_back(x * 1);
  CHECK_EQ(grad(sum(stack(uses)), {x})[0].item(), 1000);
}

TEST_CASE("tape: listings") {
  const Tensor w = parameter(ones({4, 5}));
  const amp::Autocast autocast({.dtype = DType::bf16});
  const Tensor loss = sum(matmul(ones({3, 4}), w) * 2);
  CHECK_EQ(format_tape(loss),
           "%0: f32[4, 5]  = leaf\n"
           "%1: bf16[4, 5] = cast(%0)\n"
           "%2: bf16[3, 5] = matmul(constant bf16, %1)\n"
           "%3: bf16[3, 5] = mul(%2, scalar)\n"
           "%4: f32[3, 5]  = cast(%3)\n"
           "%5: f32[]      = sum(%4)\n");
  const std::string dot = format_tape_dot(loss);
  for (const char* part : {"digraph tape {", R"(n1 [label="cast\nbf16[4, 5]")", "n4 -> n5;"}) {
    CHECK_NE(dot.find(part), std::string::npos);
  }
  CHECK_ERROR(format_tape(ones({1})), "no history");
}
