// What has to hold in every mode.
#include "support/testing.h"

using amp::Precision;
using enum DType;

namespace {

/// In the style of sharpness-aware minimisation: descends along the gradient at a point a little way uphill.
struct Sharpness : optim::ClosureOptimizer {
  explicit Sharpness(const Tensors& weights) : ClosureOptimizer(weights, 0.1) {}
  void update(optim::Objective& objective) override {
    objective();
    const Tensor length = optim::clip_grad_norm(parameters(), 0);
    for (const Tensor& w : parameters()) w += state(w, "uphill").copy_(0.02 * w.grad() / length);
    objective();
    for (const Tensor& w : parameters()) w -= state(w, "uphill") + current_lr() * w.grad();
  }
};

struct Run {
  Run(const std::string& mode, const std::string& kind, const amp::PrecisionOptions& options = {}, Device where = {})
      : precision(mode, options), device(where) {
    model.to(device);
    precision.setup(model);
    if (kind == "Adam") optimizer = std::make_unique<optim::Adam>(model.parameters(), optim::AdamOptions{.lr = 0.02});
    if (kind == "LBFGS")
      optimizer = std::make_unique<optim::LBFGS>(model.parameters(), optim::LBFGSOptions{.max_iter = 3});
    if (kind == "own") optimizer = std::make_unique<Sharpness>(model.parameters());
  }

  /// Fits a linear map, and returns the last loss.
  double train(int first, int last) {
    double loss = 0;
    for (int step = first; step < last; ++step) {
      manual_seed(step);
      const Tensor x = randn({24, 3}, f32, device);
      loss = precision.step(*optimizer, [&] { return mse_loss(model(x), 3 * slice(x, 1, 0, 2) - 1); }).loss();
    }
    return loss;
  }
  auto state() const {
    return std::tuple(values(model.state_dict()), values(optimizer->state_dict()), values(precision.state_dict()));
  }

  nn::Sequential model = (manual_seed(0), nn::Sequential(nn::Linear(3, 5), nn::Linear(5, 2)));
  Precision precision;
  std::unique_ptr<optim::Optimizer> optimizer;
  Device device;
};

}  // namespace

TEST_CASE("modes: LBFGS, and an optimizer that evaluates twice, work in each") {
  for (const std::string& mode : all_modes) {
    for (const Device device : test_devices(mode)) {
      INFO(mode, " on ", device);
      const double floor = mode == "fp8-mixed" ? 0.1 : 0.01;  // from about 10
      CHECK_LT(Run(mode, "LBFGS", {}, device).train(0, 10), floor);
      CHECK_LT(Run(mode, "own", {}, device).train(0, 30), floor);
    }
  }
}

TEST_CASE("modes: 20 steps are the same bits as 10, a saved state in new objects, and 10") {
  for (const std::string& mode : all_modes) {
    for (const char* kind : {"Adam", "LBFGS", "own"}) {
      for (const auto how : {amp::WeightUpdate::master, amp::WeightUpdate::kahan, amp::WeightUpdate::stochastic}) {
        if (how != amp::WeightUpdate::master && !mode.ends_with("true")) continue;
        INFO(mode, " with ", std::string(kind), " and rule ", static_cast<int>(how));
        Run whole(mode, kind, {.weight_update = how});
        whole.train(0, 10);
        Run resumed(mode, kind, {.weight_update = how});
        resumed.precision.load_state_dict(whole.precision.state_dict());
        resumed.optimizer->load_state_dict(whole.optimizer->state_dict());
        resumed.model.load_state_dict(whole.model.state_dict());
        whole.train(10, 20);
        resumed.train(10, 20);
        CHECK(resumed.state() == whole.state());
      }
    }
  }
}

TEST_CASE("modes: a run moves to a higher precision with its optimizer") {
  for (const char* kind : {"Adam", "LBFGS"}) {
    Run run("bf16-true", kind);
    const double coarse = run.train(0, 200);
    run.precision = Precision("fp64");
    run.precision.setup(run.model);
    CHECK_LT(run.train(200, 400), 1e-6 * coarse);
  }
}

TEST_CASE("modes: a step by hand is the step with a closure") {
  for (const std::string& mode : all_modes) {
    INFO(mode);
    Run automatic(mode, "Adam");
    Run manual(mode, "Adam");
    const Tensor x = randn({4, 3});
    for (const double factor : {0.01, double{NAN}, 1e9, 0.01}) {
      const auto expected = automatic.precision.step(
          *automatic.optimizer, [&] { return factor * mean(automatic.model(x)); }, {.clip_norm = 0.01});
      manual.optimizer->zero_grad();
      const Tensor loss = [&] {
        const auto context = manual.precision.forward_context();
        return factor * mean(manual.model(x));
      }();
      manual.precision.backward(loss);
      const auto report = manual.precision.step(*manual.optimizer, {.clip_norm = 0.01});
      CHECK_EQ(report.skip_reason(), expected.skip_reason());
      CHECK(same({report.loss(), report.scale(), report.grad_norm()},
                 {expected.loss(), expected.scale(), expected.grad_norm()}));
      CHECK(manual.state() == automatic.state());
    }
    CHECK_ERROR(manual.precision.step(*manual.optimizer), "precision.backward(loss)");
  }
}

TEST_CASE("modes: backward by hand takes every option, and no gradient is ever left scaled") {
  Precision precision("fp16");
  const Tensor w = parameter(tensor({1, 2}));
  const Tensor y = w * w * w;
  precision.backward(y, {.seed = tensor({1, 10}), .retain_graph = true});
  CHECK_EQ(values(w.grad()), Values{3, 120});
  w.zero_grad();
  precision.backward(sum(y), {.create_graph = true});
  CHECK_EQ(values(grad(sum(w.grad()), {w})[0]), Values{6, 12});
  optim::LBFGS lbfgs({w});
  CHECK_ERROR(precision.step(lbfgs), "LBFGS", "closure");

  const Tensor input = parameter(ones({2}));
  optim::SGD sgd({w}, {.lr = 0});
  Tensor middle;
  precision.step(sgd, [&] {
    (middle = w * input).retain_grad();
    return sum(middle);
  });
  CHECK_EQ(values({input.grad(), middle.grad()}), Values{1, 2, 1, 1});
}

TEST_CASE("modes: optimizers with losses of their own adjust one scaler once") {
  const Tensor a = parameter(zeros({1}));
  const Tensor b = parameter(zeros({1}));
  optim::SGD first({a}, {.lr = 1});
  optim::SGD second({b}, {.lr = 1});
  Precision precision("fp16", {.scaler = amp::GradScaler({.init_scale = 8, .growth_interval = 1})});
  auto both = [&](double factor) {
    precision.step(first, [&] { return a * factor; }, {.adjust_scale = false});
    precision.step(second, [&] { return b * 1; });
    return precision.scale();
  };
  CHECK_EQ(Values{both(1), both(1e38), a.item(), b.item()}, Values{16, 8, -1, -2});
}

TEST_CASE("modes: by hand, a loss counts only for the gradients that it is still in") {
  const Tensor a = parameter(ones({1}));
  const Tensor b = parameter(ones({1}));
  optim::SGD first({a}, {.lr = 0});
  optim::SGD second({b}, {.lr = 0});
  Precision precision("fp32");
  precision.backward(a * NAN);
  first.zero_grad();
  precision.backward(a * 5);
  precision.backward(b * 2);
  CHECK_EQ(Values{precision.step(first, {.adjust_scale = false}).loss(), precision.step(second).loss()}, Values{5, 2});

  auto repair = [&] { a.grad().fill_(0); };
  CHECK(precision.step(first, [&] { return sqrt(a - 1); }, {.on_gradients = repair}).applied());
}

TEST_CASE("modes: a point that no scale can help costs LBFGS only one back-off") {
  const Tensor w = parameter(zeros({1}));
  optim::LBFGS lbfgs({w});
  Precision precision("fp16");
  CHECK_EQ(precision.step(lbfgs, [&] { return sqrt(w); }).skip_reason(), amp::SkipReason::overflow);
  CHECK_EQ(precision.scale(), 32768);
}

TEST_CASE("modes: inputs and outputs convert through any nesting") {
  using Batch =
      std::map<std::string,
               std::tuple<Tensors, std::optional<Tensor>, std::pair<int, Tensor>, std::string, std::vector<bool>>>;
  const Batch batch = {{"a", {{ones({1}), arange(2), Tensor()}, ones({1}, f64), {7, ones({1}, f16)}, "name", {true}}}};
  const Precision precision("bf16-true");
  const auto [list, maybe, pair, name, flags] = precision.convert_input(batch).at("a");
  CHECK(std::vector{list[0].dtype(), list[1].dtype(), maybe->dtype(), pair.second.dtype()} ==
        std::vector{bf16, i64, bf16, bf16});
  CHECK_EQ(std::get<0>(batch.at("a"))[0].dtype(), f32);
  CHECK_EQ(Precision("fp64").convert_input(StateDict{{"x", ones({1})}}).at("x").dtype(), f64);
  CHECK_EQ(precision.convert_input({ones({1}), ones({2})})[1].dtype(), bf16);
  CHECK_EQ(precision.convert_output(ones({1}, bf16)).dtype(), f32);
  CHECK_EQ(precision.convert_output(ones({1}, f64)).dtype(), f64);
}

TEST_CASE("modes: an update that throws, or a rate that is not finite, changes nothing") {
  struct Failing : optim::Optimizer {
    explicit Failing(const Tensor& w) : Optimizer({w}, 1) {}
    void update() override {
      parameters()[0] -= state(parameters()[0], "count") += 1;
      throw std::logic_error("no");
    }
  };
  for (const char* mode : {"fp32", "bf16-true"}) {
    const Tensor a = parameter(ones({1}));
    const Tensor b = parameter(ones({1}));
    Precision precision(mode);
    precision.setup({a, b});
    optim::SGD sgd({a}, {.lr = 1});
    Failing failing(b);
    CHECK_THROWS_AS(precision.step({sgd, failing}, [&] { return a + b; }), std::logic_error);
    optim::SGD scheduled({b}, {.lr = 1});
    scheduled.set_schedule(rsqrt);
    CHECK_ERROR(precision.step({sgd, scheduled}, [&] { return a + b; }), "schedule", "inf");
    CHECK_EQ(values({a, b}), Values{1, 1});
    CHECK_EQ(b.dtype(), a.dtype());
    CHECK_EQ(sgd.step_count(), 0);
    CHECK_FALSE(failing.state_dict().contains("state.0.count"));
  }
}
