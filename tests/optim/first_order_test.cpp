#include <fstream>
#include <sstream>

#include "support/testing.h"

namespace {

Tensor wave(int64_t rows, int64_t columns, double rate) {
  return reshape(sin(rate * arange(1, rows * columns + 1, DType::f64)), {rows, columns});
}

/// The optimizers of tools/make_optimizer_fixtures.py.
std::unique_ptr<optim::Optimizer> make(const std::string& name, const Tensor& w, const Tensor& b) {
  auto own = [](auto optimizer, const optim::Schedule& schedule = {}) {
    optimizer.set_schedule(schedule);
    return std::make_unique<decltype(optimizer)>(std::move(optimizer));
  };
  if (name == "sgd") return own(optim::SGD({w, b}, {.lr = 0.1}));
  if (name == "sgd_momentum") return own(optim::SGD({w, b}, {.lr = 0.1, .momentum = 0.9, .weight_decay = 0.01}));
  if (name == "sgd_nesterov")
    return own(optim::SGD({w, b}, {.lr = 0.1, .momentum = 0.8, .weight_decay = 0.1, .nesterov = true}));
  if (name == "adam") return own(optim::Adam({w, b}));
  if (name == "adam_decay")
    return own(optim::Adam({w, b}, {.lr = 0.05, .beta1 = 0.8, .beta2 = 0.9, .eps = 1e-3, .weight_decay = 0.1}));
  if (name == "adamw") return own(optim::AdamW({w, b}, {.lr = 0.05}));
  if (name == "adam_cosine") return own(optim::Adam({w, b}, {.lr = 0.1}), optim::cosine(12, 0.1));
  if (name == "sgd_step_decay") return own(optim::SGD({w, b}, {.lr = 0.3, .momentum = 0.5}), optim::step_decay(3, 0.5));
  auto adamw = own(optim::AdamW({w}, {.lr = 0.05, .beta2 = 0.99, .weight_decay = 0.3}));
  adamw->add_group({b}, {.lr = 0.2, .weight_decay = 0});
  return adamw;
}

/// Sign descent with momentum.
struct Signum : optim::Optimizer {
  Signum(const Tensors& weights, double lr) : Optimizer(weights, lr) {}
  void update() override {
    for (const Tensor& w : parameters()) w -= current_lr(group_of(w)) * sign(state(w, "velocity") += w.grad());
  }
};

}  // namespace

TEST_CASE("optimizers: follow PyTorch's trajectories in fp64, also across a saved state") {
  std::map<std::string, std::vector<Values>> cases;
  std::ifstream file(MANTISSA_TESTS "/fixtures/optimizers.txt");
  for (std::string line, name; std::getline(file, line);) {
    std::istringstream words(line);
    if (words >> name && name != "#")
      cases[name].emplace_back(std::istream_iterator<double>(words), std::istream_iterator<double>());
  }
  REQUIRE_EQ(cases.size(), 9);
  for (const Device device : test_devices()) {
    for (const auto& each : cases) {
      const Tensor w = parameter(wave(2, 3, 0.7).to(device));
      const Tensor b = parameter(wave(1, 2, 1.3).to(device));
      auto optimizer = make(each.first, w, b);
      for (int step = 0; step < std::ssize(each.second); ++step) {
        INFO(each.first, ", step ", step, " on ", device);
        optimizer->step([&] {
          const Tensor y = linear(wave(4, 3, 1.1 + step).to(device), w);
          return mse_loss(tanh(step % 3 != 1 ? y + b : y), wave(4, 2, 0.4).to(device));
        });
        CHECK_CLOSE(values({w, b}), each.second[step], 0, 1e-10);
        if (step == 5) {
          const StateDict state = optimizer->state_dict();
          (optimizer = make(each.first, w, b))->load_state_dict(state);
        }
      }
    }
  }
}

TEST_CASE("optimizers: Adam on f16 weights neither divides by zero nor loses its step") {
  const Tensor w = parameter(ones({2}, DType::f16));
  w.set_grad(tensor({0, 1e-4}, DType::f16));
  optim::Adam({w}, {.lr = 1e-3}).step();
  CHECK_CLOSE(values(w), {1, 0.999}, 0, 0x1p-12);
}

TEST_CASE("optimizers: small steps on a bf16 weight add up, and a write to the weight wins") {
  for (const bool own : {false, true}) {
    const Tensor w = parameter(ones({40}, DType::bf16));
    optim::SGD sgd({w}, {.lr = 1e-4});
    Signum signum({w}, 1e-4);
    optim::Optimizer& optimizer = own ? static_cast<optim::Optimizer&>(signum) : sgd;
    w.set_grad(-ones_like(w));
    for (int i = 0; i < 1000; ++i) optimizer.step();
    CHECK_EQ(w.dtype(), DType::bf16);
    CHECK_CLOSE(values(w), Values(40, 1.1), 0, 0x1p-8);
    w.detach()[3].fill_(5);
    optimizer.step();
    CHECK_EQ(w[3].item(), 5);
  }
}

TEST_CASE("optimizers: large and strided parameters, with the same bits for any number of threads") {
  auto train = [](int count, bool strided) {
    const Threads threads(count);
    manual_seed(0);
    const Tensor start = randn({301, 203});
    const Tensor w = (strided ? scattered(start) : start).requires_grad_();
    optim::AdamW adam({w});
    for (int i = 0; i < 2; ++i) {
      w.set_grad(randn(w.shape()));
      optim::clip_grad_norm({w}, 1);
      adam.step();
    }
    return values(w);
  };
  CHECK_EQ(train(2, false), train(1, false));
  CHECK_EQ(train(2, true), train(1, false));
}

TEST_CASE("optimizers: one's own gets groups, schedules and saved state") {
  const Tensor a = parameter(zeros({1}));
  const Tensor b = parameter(zeros({1}));
  Signum signum({a}, 1);
  signum.add_group({b}, {.lr = 10});
  signum.set_schedule(optim::step_decay(1, 0.5));
  for (int i = 0; i < 2; ++i) signum.step([&] { return a - b; });
  CHECK_EQ(values({a, b}), Values{-1.5, 15});
  CHECK_EQ(signum.state_dict().at("state.1.velocity").item(), -2);
  signum.set_lr(4);
  CHECK_EQ(signum.current_lr(1), 1);
}

TEST_CASE("optimizers: bad settings and state") {
  const Tensor w = parameter(ones({2}));
  CHECK_ERROR(optim::SGD({}), "SGD", "no parameters");
  CHECK_ERROR(optim::SGD({w, w}), "repeats");
  CHECK_ERROR(optim::SGD({w * 2}), "result of mul");
  CHECK_ERROR(optim::SGD({w}, {.lr = -1}), "lr", "-1");
  CHECK_ERROR(optim::SGD({w}, {.nesterov = true}), "momentum");
  CHECK_ERROR(optim::AdamW({w}, {.beta2 = 1}), "AdamW", "beta2");
  CHECK_ERROR(optim::Adam({w}, {.eps = NAN}), "eps");

  optim::Adam adam({w});
  CHECK_ERROR(adam.add_group({parameter(w)}, {.momentum = 0.9}), "beta1");
  CHECK_ERROR(adam.add_group({parameter(w), w}), "repeats");
  CHECK_ERROR(adam.set_lr(1, 1), "no group 1");
  CHECK_EQ(adam.parameters().size(), 1);

  adam.step([&] { return sum(w); });
  const StateDict good = adam.state_dict();
  for (const auto& [key, tensor] : StateDict{{"state.0.exp_avg", ones({3})},
                                             {"state.1.step", ones({})},
                                             {"state.0.other", ones({2})},
                                             {"step_count", full({}, -1)}}) {
    StateDict bad = good;
    bad.set(key, tensor);
    const std::string name = key;
    CHECK_ERROR(adam.load_state_dict(bad), name);
  }
  CHECK_EQ(values(adam.state_dict()), values(good));
  CHECK_ERROR(optim::SGD({w}, {.momentum = 0.9}).load_state_dict(good), "missing: state.0.momentum_buffer");
}

TEST_CASE("schedules: warm-up, then a cosine") {
  auto factors = [](const optim::Schedule& schedule) { return values(schedule(arange(8, DType::f64))); };
  CHECK_CLOSE(factors(optim::warmup(4, optim::cosine(2, 0.2))), {0.25, 0.5, 0.75, 1, 1, 0.6, 0.2, 0.2}, 1e-15);
  CHECK_EQ(factors(optim::warmup(2)), Values{0.5, 1, 1, 1, 1, 1, 1, 1});
  CHECK_EQ(factors(optim::warmup(0)), Values(8, 1));
  CHECK_ERROR(optim::cosine(0), "cosine", "steps");
}

TEST_CASE("clipping: by norm and by value") {
  for (const Device device : test_devices()) {
    for (const double size : {1.0, 1e30, 1e-30, 1e200}) {
      const DType dtype = size > 1e38 ? DType::f64 : DType::f32;
      const Tensors ws = {parameter(zeros({1}, dtype, device)), parameter(zeros({1}, dtype, device)),
                          parameter(zeros({1}))};
      ws[0].set_grad(full_like(ws[0], 3 * size));
      ws[1].set_grad(full_like(ws[1], -4 * size));
      CHECK_CLOSE(values(optim::clip_grad_norm(ws, 0)), {5 * size}, 1e-6);
      CHECK_CLOSE(values(optim::clip_grad_norm(ws, 6 * size)), {5 * size}, 1e-6);
      CHECK_CLOSE(values(optim::clip_grad_norm({ws[0], ws[1], ws[0]}, size)), {5 * size}, 1e-6);
      optim::clip_grad_value(ws, 0.7 * size);
      CHECK_CLOSE(values({ws[0].grad(), ws[1].grad()}), {0.6 * size, -0.7 * size}, 1e-6);
    }
  }
  const Tensor w = parameter(zeros({3}));
  w.set_grad(tensor({INFINITY, NAN, 2}));
  optim::clip_grad_value({w}, 1);
  CHECK(std::isnan(optim::clip_grad_norm({w}, 0.5).item()));
  CHECK_CLOSE(values(w.grad()), {INFINITY, NAN, 1}, 0);
}
