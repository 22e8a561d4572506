#include <thread>

#include "op_table.h"

namespace {

int64_t occurrences(const std::string& text, const std::string& part) {
  int64_t count = 0;
  for (std::size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

}  // namespace

TEST_CASE("compile: every op and its gradient replay to the bit") {
  for (const OpRow& row : op_table()) {
    for (const Device device : test_devices()) {
      // A recording refuses these, which functions_test.cpp checks.
      if (row.name == "operator[] by a mask" || (row.name.starts_with("linalg::") && device.is_cuda())) continue;
      INFO(row.name, " on ", device);
      auto function = [&](const Tensors& x) {
        Tensors leaves = x;
        std::erase_if(leaves, [](const Tensor& t) { return !t.requires_grad(); });
        const Tensor y = row.op(x);
        Tensors results = y.requires_grad() ? grad(sum(square(y)), leaves, {.allow_unused = true}) : Tensors();
        std::erase_if(results, [](const Tensor& t) { return !t.defined(); });
        results.push_back(y);
        return results;
      };
      const auto compiled = compile(function);
      for (int call = 0; call < 3; ++call) {
        manual_seed(call);
        Tensors x;
        for (const Input& input : row.cases[call == 2 ? row.cases.size() - 2 : 0]) {
          x.push_back(input.below > 0 ? randint(0, input.below, input.shape, DType::i64, device)
                                      : parameter(row.low + (row.high - row.low) * rand(input.shape, {}, device)));
        }
        CHECK(same(values(compiled(x)), values(function(x))));
      }
    }
  }
}

TEST_CASE("compile: autocast works as it does eagerly, and leaves nothing behind") {
  const Tensor x = randn({3, 4});
  const Tensor w = parameter(randn({4, 5}));
  const Tensor b = parameter(randn({5}));
  auto function = [&](const Tensor& in) {
    const amp::Autocast autocast({.dtype = DType::f16, .level = amp::Level::O1});
    return mean(matmul(in, w) + b);
  };
  const auto compiled = compile(function);
  CHECK_ERROR(compiled.listing(), "call the function first");
  CHECK_EQ(compiled(x).dtype(), DType::f32);
  CHECK_EQ(values(compiled(x)), values(function(x)));
  CHECK_EQ(occurrences(compiled.listing({.optimized = false}), "cast("), 3);
  CHECK_FALSE(amp::autocast_state().options().enabled);

  const auto plain = compile([&](const Tensor& in) { return matmul(in, w) * matmul(in, w); });
  for (int round = 0; round < 2; ++round) {
    CHECK_EQ(plain(x).dtype(), DType::f32);
    for (const DType dtype : {DType::f16, DType::bf16}) {
      const amp::Autocast autocast({.dtype = dtype});
      CHECK_EQ(plain(x).dtype(), dtype);
    }
  }
  CHECK_EQ(plain.recordings(), 3);
  CHECK_EQ(occurrences(plain.listing({.optimized = false}), "cast("), 4);
  CHECK_EQ(occurrences(plain.listing(), "cast("), 1);  // the weight remembers its own
}

TEST_CASE("compile: results are the caller's own, and writes in place happen once for each call") {
  for (const Device device : test_devices()) {
    const Tensor total = zeros({2}, {}, device);
    Tensor latest;
    const auto compiled = compile([&](const Tensor& x) {
      const Tensor constant = tensor({1, 2}, {2}, {}, device);
      constant += x;
      total += constant;
      latest = -x;
      x *= 2;
      return std::pair(constant, total);
    });
    const Tensor data = ones({5, 2}, {}, device);
    std::vector<std::pair<Tensor, Tensor>> results(5);
    for (int i = 0; i < 5; ++i) results[i] = compiled(data[i] += i);
    for (int i = 0; i < 5; ++i) CHECK_EQ(values(results[i].first), Values{2.0 + i, 3.0 + i});
    CHECK_EQ(values(results[1].second), Values{5, 7});
    CHECK_EQ(values(total), Values{20, 25});
    CHECK_EQ(values(latest), Values{-5, -5});
    CHECK_EQ(values(data[4]), Values{10, 10});
    CHECK_EQ(compiled.recordings(), 1);
  }
}

TEST_CASE("compile: arguments may overlap each other and captured state") {
  const auto compiled = compile([](const Tensor& a, const Tensor& b) {
    const Tensor before = b.to(DType::f16);
    a += 1;
    return before + b.to(DType::f16);
  });
  const Tensor x = ones({2});
  CHECK_EQ(values(compiled(ones({2}), x)), Values{2, 2});
  CHECK_EQ(values(compiled(x, x)), Values{3, 3});
}

TEST_CASE("compile: records again for what has changed, and keeps a bounded number of programs") {
  nn::Sequential model(nn::Linear(2, 2), nn::Dropout());
  Tensor shift = zeros({2});
  auto function = [&](const Tensor& x) { return model(x) + shift; };
  const auto compiled = compile(function);
  auto records = [&](const Tensor& x) {
    const int64_t before = compiled.recordings();
    manual_seed(before);
    const Tensor got = compiled(x);
    manual_seed(before);
    CHECK_EQ(values(got), values(function(x)));
    return compiled.recordings() > before;
  };
  const Tensor x = randn({2, 2});
  CHECK(records(x));
  CHECK_FALSE(records(x + 1));
  CHECK(records(transpose(x, 0, 1)));
  CHECK(records(x.to(DType::f64)));
  model.eval();
  CHECK(records(x));
  model.train();
  CHECK_FALSE(records(x));
  std::thread([&] { CHECK(records(x)); }).join();  // each thread has its own random numbers
  const StateDict views = model.state_dict();
  model.to(DType::f64);
  CHECK(records(x));
  shift = ones({2});
  CHECK(records(x));
  model.push_back(nn::Tanh());
  CHECK(records(x));
  for (int64_t batch = 3; batch < 35; ++batch) CHECK(records(randn({batch, 2})));
  CHECK_FALSE(records(randn({3, 2})));
  CHECK(records(x));
}

TEST_CASE("compile: what cannot be replayed is refused by name, and changes nothing") {
  const Tensor state = ones({2});
  const Tensor w = parameter(ones({2}));
  Tensor kept;
  auto with = [&](const std::function<void(const Tensor&)>& action) {
    compile([&](const Tensor& x) {
      state += 1;
      kept = x * 2;
      action(x);
    })(ones({2}));
  };
  CHECK_ERROR(with([](const Tensor& x) { sum(x).item(); }), "item: ", "reading a value on the host");
  CHECK_ERROR(with([&](const Tensor&) { state.to_vector<float>(); }), "to_vector: ", "host");
  CHECK_ERROR(with([](const Tensor& x) { to_string(x); }), "printing");
  CHECK_ERROR(with([](const Tensor& x) { x[x > 0]; }), "operator[]: ");
  CHECK_ERROR(with([](const Tensor& x) { io::save_npy("never written", x); }), "io::save_npy: ", "file");
  CHECK_ERROR(with([&](const Tensor& x) { sum(w * x).backward(); }), "backward: ", "grad()");
  CHECK_ERROR(with([&](const Tensor&) { optim::SGD({w}).step(); }), "SGD: ", "Precision::compile");
  std::string elsewhere;
  with([&](const Tensor& x) {
    std::thread([&, y = x + 1] { elsewhere = wrong_error([&] { values(y); }, {"no values yet"}); }).join();
  });
  CHECK_EQ(elsewhere, "");
  CHECK_EQ(values(state), Values{2, 2});
  CHECK_EQ(values(kept), Values{2, 2});
}

TEST_CASE("compile: what would differ from a plain call is refused, or made right") {
  const Tensor w = parameter(full({}, 3));
  const auto slope = compile([&](const Tensor& a) { return grad(a * w, {w})[0]; });
  CHECK_EQ(slope(parameter(full({}, 2))).item(), 2);
  CHECK_ERROR(slope(w * w), "history");
  CHECK_ERROR(slope(w), "another way");
  CHECK_ERROR(compile([](const Tensor& a, const Tensor& b) { return grad(a * b, {a})[0]; })(w, w), "another way");
  CHECK_ERROR(compile([&] { w.zero_grad(); })(), "zero_grad", "stored gradient");
  CHECK_ERROR(compile([&] { return w.grad(); })(), "stored gradient");
  const optim::SGD sgd({w});
  CHECK_ERROR(compile([&] { return w * sgd.lr(); })(), "lr");

  const Tensor state = randn({70, 70});
  const Values symmetric = values(state + transpose(state, 0, 1));
  compile([&](const Tensor& y) { state += transpose(y, 0, 1); })(state);
  CHECK_CLOSE(values(state), symmetric, 0);

  nn::Dropout layer;
  const auto switching = compile([&](const Tensor& x) {
    layer.eval();
    const Tensor target = layer(x);
    layer.train();
    return layer(x) - target;
  });
  for (int i = 0; i < 3; ++i) switching(state);
  CHECK_EQ(switching.recordings(), 1);
}
