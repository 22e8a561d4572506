// Adam's narrow moments, state of one's own, Muon and Ema.
#include "io/scratch.h"
#include "support/testing.h"

namespace {

using optim::Moments;

/// A moment in f32, which another optimizer gets by loading the state and taking a step that changes nothing.
Values moment_of(const optim::Adam& adam, const std::string& name) {
  const Tensor twin = parameter(adam.parameters()[0].detach().to(DType::f32));
  optim::AdamW wide({twin}, {.beta1 = 1 - 1e-12, .beta2 = 1 - 1e-12});
  wide.load_state_dict(adam.state_dict());
  twin.set_grad(zeros_like(twin));
  wide.step();
  return values(wide.state_dict().at("state.0." + name));
}

/// Adafactor in miniature: a value for each row, and a count that is no tensor of any parameter.
struct ByRows : optim::Optimizer {
  explicit ByRows(const Tensors& weights) : Optimizer(weights, 0.1) {}
  void update() override {
    count += 1;
    for (const Tensor& w : parameters()) {
      const Tensor squares = state(w, "squares", {w.size(0), columns}, DType::bf16);
      const Tensor visits = state(w, "visits", {}, DType::i32);
      squares += mean(square(w.grad()), 1, true);
      visits += 1;
      w -= current_lr() * w.grad() / sqrt(squares.to(DType::f32) * count.item() / visits);
    }
    if (rebinds) count = count + 1;
    if (throws) throw std::runtime_error("no update");
  }

  Tensor count = register_state("count", zeros({}, DType::i64));
  Tensor log_rate = register_state("lr", full({}, -3));
  int64_t columns = 1;
  bool throws = false, rebinds = false;
};

}  // namespace

TEST_CASE("moments: a slow decay does not stall, and a small moment beside a large one is right on average") {
  for (const Moments moments : {Moments::bf16, Moments::block8}) {
    const Tensor w = parameter(zeros({4099}));
    optim::AdamW adam({w}, {.beta1 = 0.999, .moments = moments});
    const Tensor is_loud = arange(4099) - 256 * floor(arange(4099) / 256) == 0;  // it holds each block's scale up
    for (int step = 0; step <= 700; ++step) {
      w.set_grad(where(is_loud, 1.0, step == 0 ? -10.0 : 0.0));
      adam.step();
    }
    const double left = std::pow(0.999, 700);
    CHECK_CLOSE(values(mean(tensor(moment_of(adam, "exp_avg"))[!is_loud])), {-0.01 * left}, 0.02);
    CHECK_CLOSE(values(mean(tensor(moment_of(adam, "exp_avg_sq"))[!is_loud])), {0.1 * left}, 0.02);
  }
}

TEST_CASE("moments: have the same bits on every device, follow f32, and take the bytes that they promise") {
  for (const Shape& shape : {Shape{33, 271}, Shape{2, 260}, Shape{3}, Shape{}, Shape{0, 2}}) {
    auto train = [&](Moments moments, Device device) {
      manual_seed(0);
      const Tensor w = parameter(zeros(shape, {}, device));
      optim::AdamW adam({w}, {.lr = 0.01, .moments = moments});
      for (int step = 0; step < 5; ++step) {
        w.set_grad((randn(shape) + 1).to(device));
        adam.step();
      }
      return values(w);
    };
    for (const Moments moments : {Moments::bf16, Moments::block8}) {
      const Values on_cpu = train(moments, Device::cpu());
      CHECK_CLOSE(on_cpu, train(Moments::f32, Device::cpu()), 0, moments == Moments::bf16 ? 5e-4 : 1e-2);
      for (const Device device : test_devices()) CHECK_CLOSE(train(moments, device), on_cpu, 0, 1e-8);
    }
  }

  const auto before = static_cast<double>(memory_stats(Device::cpu()).in_use);
  nn::Linear layer(512, 512);
  amp::Precision precision("bf16-true", {.weight_update = amp::WeightUpdate::stochastic});
  precision.setup(layer);
  optim::AdamW adam(layer.parameters(), {.moments = Moments::block8});
  precision.step(adam, [&] { return mean(layer(randn({4, 512}))); });
  CHECK_CLOSE({(static_cast<double>(memory_stats(Device::cpu()).in_use) - before) / (513 * 512)}, {6.05}, 0, 0.05);
}

TEST_CASE("moments: load in any other form, and broken codes are refused") {
  const Tensor w = parameter(zeros({2, 150}));
  w.set_grad(randn({2, 150}) + 4);
  for (const Moments from : {Moments::f32, Moments::bf16, Moments::block8}) {
    optim::AdamW first({w}, {.moments = from});
    first.step();
    for (const Moments to : {Moments::f32, Moments::bf16, Moments::block8}) {
      optim::AdamW second({w}, {.beta1 = 1 - 1e-12, .beta2 = 1 - 1e-12, .moments = to});
      second.load_state_dict(first.state_dict());
      second.step();
      CHECK_EQ(second.state_dict().contains("state.0.moment_scales"), to == Moments::block8);
      CHECK_CLOSE(moment_of(second, "exp_avg"), values(0.1 * w.grad()), 0.14);
      CHECK_CLOSE(moment_of(second, "exp_avg_sq"), values(0.001 * square(w.grad())), 0.14);
    }
  }
  optim::AdamW adam({w}, {.moments = Moments::block8});
  adam.step();
  StateDict state = adam.state_dict();
  state.set("state.0.moment_scales", ones({1, 2}));
  CHECK_ERROR(adam.load_state_dict(state), "moment_scales", "[1, 2]");
  state.erase("state.0.moment_scales");
  CHECK_ERROR(adam.load_state_dict(state), "moment_scales");
}

TEST_CASE("own state: an update that throws restores it, and misuse is an error") {
  const Tensor w = parameter(ones({3, 2}));
  ByRows optimizer({w});
  w.set_grad(ones({3, 2}));
  optimizer.step();
  const Values before = values(optimizer.state_dict());
  optimizer.throws = true;
  CHECK_THROWS(optimizer.step());
  CHECK_EQ(values(optimizer.state_dict()), before);
  CHECK_EQ(optimizer.count.item(), 1);
  optimizer.throws = false;
  optimizer.columns = 2;
  CHECK_ERROR(optimizer.step(), "\"squares\"", "bf16[3, 2]", "bf16[3, 1]");
  optimizer.columns = 1;
  StateDict state = optimizer.state_dict();
  state.erase("registered.count");
  CHECK_ERROR(optimizer.load_state_dict(state), "registered.count");
  optimizer.rebinds = true;
  CHECK_ERROR(optimizer.step(), "\"count\"", "`=`");
}

TEST_CASE("optimizers: every kind of state passes over a skipped step, replays, and resumes to the bit") {
  using Make = std::function<std::unique_ptr<optim::Optimizer>(const Tensors&)>;
  auto adam_in = [](Moments moments) -> Make {
    return [=](const Tensors& w) { return std::make_unique<optim::AdamW>(w, optim::AdamWOptions{.moments = moments}); };
  };
  const Make muon = [](const Tensors& w) { return std::make_unique<optim::Muon>(w); };
  const Make by_rows = [](const Tensors& w) { return std::make_unique<ByRows>(w); };
  const Scratch scratch;
  for (const Make& make : {adam_in(Moments::bf16), adam_in(Moments::block8), muon, by_rows}) {
    for (const char* mode : {"bf16-true", "nvfp4", "fp64"}) {
      for (const Device device : test_devices("bf16")) {
        INFO(mode, " on ", device);
        auto run = [&](int first, int last, bool is_compiled) {
          manual_seed(first);
          nn::Linear layer(18, 17, {.bias = false});
          layer.to(device);
          amp::Precision precision(mode, {.weight_update = amp::WeightUpdate::stochastic});
          precision.setup(layer);
          const auto optimizer = make(layer.parameters());
          optim::Ema ema(*optimizer, 0.5);
          const std::vector<io::Part> parts{{"layer", layer}, {"optimizer", *optimizer}, {"ema", ema}};
          if (first > 0) io::load_checkpoint(scratch.file, parts);
          auto state = [&] { return std::vector{values(optimizer->state_dict()), values(ema.state_dict())}; };
          auto loss = [&](const Tensor& x) { return mean(square(layer(x) - 1)); };
          const auto compiled = precision.compile(*optimizer, loss);
          for (int i = first; i < last; ++i) {
            const auto before = state();
            const Tensor x = randn({4, 18}, {}, device) * (i == 1 ? NAN : 1);
            is_compiled ? compiled(x) : precision.step(*optimizer, [&] { return loss(x); });
            ema.update();
            CHECK_EQ(state() == before, i == 1);
          }
          io::save_checkpoint(scratch.file, parts);
          return state();
        };
        const auto whole = run(0, 5, false);
        run(0, 3, true);
        CHECK(run(3, 5, true) == whole);
      }
    }
  }
}

TEST_CASE("muon: a step has singular values near 1, and the gradient's vectors") {
  manual_seed(0);
  for (const Shape& shape : {Shape{6, 24}, Shape{24, 6}}) {
    const Tensor w = parameter(ones(shape));
    optim::Muon muon({w}, {.lr = 0.5});
    w.set_grad(1e-3 * randn(shape));
    muon.step();
    const auto [u, s, vh] = linalg::svd(w.grad());
    const Tensor step = (0.95 - w.detach()) / (shape[0] > shape[1] ? 1 : 0.5);  // less the decay, over the rate
    Tensor wanted = s / norm(s);
    for (int i = 0; i < 5; ++i) wanted = 3.4445 * wanted - 4.775 * pow(wanted, 3) + 2.0315 * pow(wanted, 5);
    CHECK_CLOSE(values(step), values(matmul(u * wanted, vh)), 0, 0.03);
  }
  CHECK_ERROR(optim::Muon({parameter(ones({3}))}), "Muon", "matrices", "f32[3]");
  CHECK_ERROR(optim::Muon({parameter(ones({3, 3}))}, {.momentum = 1}), "momentum", "is 1");
}

TEST_CASE("ema: follows the master of a 16-bit weight, and a swap leaves the training as it was") {
  const Tensor w = parameter(ones({2}));
  amp::Precision precision("bf16-true");
  precision.setup({w});
  optim::SGD sgd({w}, {.lr = 0x1p-12}), idle({parameter(ones({1}))});
  optim::Ema ema({sgd, idle}, 0.5);
  const auto step = precision.compile(sgd, [&] { return sum(w); });
  double master = 1, average = 1;
  for (int i = 0; i < 12; ++i) {
    step();
    ema.update();
    ema.update();  // no step has come between
    average = (average + (master -= 0x1p-12)) / 2;
    const auto swap = ema.swap_in();
    CHECK_EQ(values(w), values(full({2}, average, DType::bf16)));
    CHECK_EQ(values(sgd.state_dict().at("master.0")), Values(2, average));
    CHECK_ERROR(step(), "SGD", "swap_in");
    CHECK_ERROR(ema.update(), "swap_in");
    CHECK_ERROR(ema.swap_in(), "already");
  }
  CHECK_EQ(values(ema.state_dict().at("average.0")), Values(2, average));
  CHECK_EQ(values(sgd.state_dict().at("master.0")), Values(2, master));
  CHECK_ERROR(optim::Ema(sgd, 1), "decay", "is 1");
  CHECK_ERROR(ema.load_state_dict(sgd.state_dict()), "average.0");
  idle.add_group({parameter(ones({1}))});
  CHECK_ERROR(ema.update(), "1 parameters", "has 2");
}
