#include "support/testing.h"

using amp::Precision;
using amp::SkipReason;
using amp::StepReport;

namespace {

struct Training {
  explicit Training(const std::string& mode, Device device = {}) : precision(mode) {
    model.to(device);
    precision.setup(model);
    x = x.to(device);
    y = y.to(device);
    adam.set_schedule(optim::cosine(100));
  }
  Tensor loss() { return cross_entropy(model(x), y); }
  StepReport step() {
    return precision.step(adam, [&] { return loss(); }, {.clip_norm = 1});
  }
  Values state() const {
    return values({tensor(values(model.state_dict()), DType::f64), tensor(values(adam.state_dict()), DType::f64),
                   tensor(precision.scale() == 1 ? values(precision.state_dict()) : Values(), DType::f64)});
  }

  Tensor x = (manual_seed(0), randn({200, 40}));
  Tensor y = argmax(slice(x, 1, 0, 4), 1);
  nn::Sequential model{nn::Linear(40, 200), nn::ReLU(), nn::Linear(200, 4)};
  optim::Adam adam{model.parameters(), {.lr = 1e-2}};
  Precision precision;
};

/// Zero, with a gradient that overflows.
Tensor overflowing(const Tensor& w) { return sum(sqrt(w - w.detach())); }

/// In the style of sharpness-aware minimisation: descends along the gradient at a point a little way uphill.
struct TwoLooks : optim::ClosureOptimizer {
  explicit TwoLooks(const Tensor& w) : ClosureOptimizer({w}, 0.25) {}
  void update(optim::Objective& objective) override {
    const Tensor& w = parameters()[0];
    state(w, "looks") += 1;
    objective();
    const Tensor uphill = sign(w.grad());
    w += uphill;
    objective();
    w -= uphill + current_lr() * w.grad();
  }
};

}  // namespace

TEST_CASE("precision: names") {
  for (const auto& [alias, name] : std::map<std::string, std::string>{{"64", "fp64"},
                                                                      {"64-TRUE", "fp64"},
                                                                      {"32", "fp32"},
                                                                      {"32-true", "fp32"},
                                                                      {"16", "fp16-mixed"},
                                                                      {"FP16", "fp16-mixed"},
                                                                      {"16-mixed", "fp16-mixed"},
                                                                      {"amp_fp16", "fp16-mixed"},
                                                                      {"Bf16", "bf16-mixed"},
                                                                      {"amp_bf16", "bf16-mixed"},
                                                                      {"TF32", "tf32"},
                                                                      {"16-true", "fp16-true"},
                                                                      {"bf16-true", "bf16-true"},
                                                                      {"fp8", "fp8-mixed"},
                                                                      {"amp_fp8", "fp8-mixed"}}) {
    CHECK_EQ(Precision(alias).name(), name);
  }
  CHECK_ERROR(Precision("half"), "\"half\"", "fp64", "fp32", "fp16-mixed", "bf16-mixed");
  CHECK_ERROR(Precision("bf16", {.scaler = amp::GradScaler()}), "bf16-mixed", "no scaler");
}

TEST_CASE("precision: every mode learns as fp64 does, with the same bits on one thread and two") {
  auto losses = [](const std::string& mode, int count, Device device) {
    const Threads threads(count);
    Training training(mode, device);
    std::vector<StepReport> reports(12);
    for (StepReport& report : reports) report = training.step();
    Values result;
    for (const StepReport& report : reports) result.push_back(report.loss());
    return std::pair(result, training.state());
  };
  const Values exact = losses("fp64", 1, Device::cpu()).first;
  CHECK_LT(exact.back(), exact.front() / 10);
  for (const std::string& mode : all_modes) {
    INFO(mode);
    CHECK(losses(mode, 1, Device::cpu()) == losses(mode, 2, Device::cpu()));
    for (const Device device : test_devices(mode))
      CHECK_CLOSE(losses(mode, 1, device).first, exact, mode == "fp32" ? 1e-4 : mode == "fp8-mixed" ? 0.15 : 0.03);
  }
}

TEST_CASE("precision: a skipped step changes nothing, in every mode, and says why") {
  for (const std::string& mode : all_modes) {
    for (const Device device : test_devices(mode)) {
      INFO(mode, " on ", device);
      Training t(mode, device);
      t.step();
      const Values before = t.state();
      const double scale = t.precision.scale();
      CHECK_EQ(t.precision.step(t.adam, [&] { return t.loss() + INFINITY; }).skip_reason(),
               SkipReason::non_finite_loss);
      CHECK_EQ(t.precision.step(t.adam, [] { return Tensor(); }).skip_reason(), SkipReason::no_loss);
      CHECK_EQ(t.precision.step(t.adam, [] { return std::nullopt; }).scale(), scale);
      CHECK_THROWS_AS(t.precision.step(t.adam, [&]() -> Tensor { throw std::logic_error("no"); }), std::logic_error);
      CHECK_EQ(t.precision.scale(), scale);

      const StepReport report = t.precision.step(
          t.adam, [&] { return t.loss() + overflowing(t.model.parameters()[3]); }, {.clip_norm = 1, .clip_value = 1});
      CHECK_EQ(report.skip_reason(), SkipReason::overflow);
      CHECK_EQ(report.scale(), scale);
      CHECK_EQ(t.precision.scale(), scale == 1 ? 1 : scale / 2);
      CHECK_EQ(t.state(), before);
      CHECK(t.step().applied());
    }
  }
}

TEST_CASE("precision: of ten attempts with three overflows, Adam and the schedule count seven") {
  Training t("fp16");
  for (int i = 0; i < 10; ++i) {
    t.precision.step(t.adam, [&] { return i % 3 == 1 ? t.loss() * 1e8 : t.loss(); });
  }
  CHECK_EQ(t.adam.state_dict().at("state.0.step").item(), 7);
  CHECK_CLOSE({t.adam.current_lr()}, {1e-2 * (1 + std::cos(0.07 * std::acos(-1))) / 2}, 1e-14);
}

TEST_CASE("precision: a run that only skips ends in an error that names the cause") {
  const Warnings of_no_fp8_product;
  for (const std::string& mode : all_modes) {
    Precision precision(mode);
    const Tensor w = parameter(ones({1}));
    precision.setup({w});
    optim::SGD sgd({w});
    const double scale = precision.scale();
    auto run = [&](const std::function<Tensor()>& loss) {
      for (int i = 0; i < 200; ++i) precision.step(sgd, loss);
    };
    CHECK_ERROR(run([&] { return w * NAN; }), "100 steps", "forward pass");
    CHECK_EQ(precision.scale(), scale);
    CHECK_ERROR(run([&] { return overflowing(w); }), "100 steps", "backward pass");
    CHECK_EQ(precision.scale(), scale == 1 ? 1 : 0x1p-14);
  }
}

TEST_CASE("precision: clipping sees unscaled gradients") {
  const Tensor w = parameter(zeros({2}));
  optim::SGD sgd({w}, {.lr = 1});
  Precision precision("fp16", {.scaler = amp::GradScaler({.init_scale = 1024})});
  Values seen;
  const StepReport report = precision.step(sgd,
                                           [&] {
                                             return matmul(tensor({3, 4}), w);
                                           },
                                           {.clip_norm = 1, .on_gradients = [&] { seen = values(w.grad()); }});
  CHECK_EQ(seen, Values{3, 4});
  CHECK_CLOSE(values({w.grad(), w}), {0.6, 0.8, -0.6, -0.8}, 1e-7);
  CHECK_EQ(Values{report.grad_norm(), report.scale()}, Values{5, 1024});
  precision.step(sgd, [&] { return matmul(tensor({3, -4}), w); }, {.clip_norm = -1, .clip_value = 3.5});
  CHECK_EQ(values(w.grad()), Values{3, -3.5});
}

TEST_CASE("precision: micro-batches are weighted") {
  const Tensor w = parameter(ones({1}));
  optim::SGD sgd({w}, {.lr = 0});
  Precision precision("fp16");
  const StepReport report =
      precision.step(sgd, [&](int64_t i) { return w * (i == 0 ? 4 : 0); }, {.micro_batches = {1, 3}});
  CHECK_EQ(Values{w.grad().item(), report.loss()}, Values{1, 1});
  precision.step(sgd, [&](int64_t i) { return i == 0 ? std::optional(w * 4) : std::nullopt; },
                 {.micro_batches = {1, 3}});
  CHECK_EQ(w.grad().item(), 4);
  CHECK_ERROR(precision.step(sgd, [&] { return w * 1; }, {.micro_batches = {-1}}), "weight", "-1");
}

TEST_CASE("precision: a report keeps the closure's other tensors, as they were") {
  const Tensor w = parameter(ones({1}));
  optim::SGD sgd({w}, {.lr = 1});
  const StepReport report = Precision("fp32").step(sgd, [&] { return std::tuple(w[0], w * 3, w); });
  CHECK_EQ(Values{report.loss(), w.item()}, Values{1, 0});
  CHECK_EQ(values(report.outputs()), Values{3, 1});
  CHECK_FALSE(report.outputs()[0].requires_grad());
}

TEST_CASE("precision: several optimizers step or skip together") {
  const Tensor a = parameter(zeros({1}));
  const Tensor b = parameter(zeros({1}));
  optim::SGD first({a}, {.lr = 1});
  optim::SGD second({b}, {.lr = 2});
  Precision precision("fp16");
  precision.step({first, second}, [&] { return a + overflowing(b); });
  precision.step({first, second}, [&] { return a + b; });
  CHECK_EQ(Values{a.item(), b.item(), precision.scale()}, Values{-1, -2, 32768});
}

TEST_CASE("precision: mistakes in a step") {
  Training t("fp32");
  CHECK_ERROR(Precision("fp64").step(t.adam, [&] { return t.loss(); }), "f32[200, 40]", "setup");
  CHECK_ERROR(t.precision.step(t.adam, [&] { return t.model(t.x); }), "one value", "f32[200, 4]");
  CHECK_ERROR(t.precision.step(t.adam, [&] { return t.loss().detach(); }), "no history");
  CHECK_ERROR(t.precision.step(t.adam, [&] { return parameter(ones({})); }), "none of the optimizer's parameters");
  CHECK_ERROR(t.precision.step(t.adam, [&] { return t.loss().backward(), t.loss(); }), "called backward");
  CHECK_ERROR(t.precision.step(t.adam, [&] { return cross_entropy(t.model(t.x), t.y + 1); }), "index 4");
  CHECK_EQ(t.adam.step_count(), 0);
}

TEST_CASE("precision: fp64 converts the model, which then takes f32 inputs anywhere") {
  Training t("fp64");
  CHECK_EQ(t.model.parameters()[0].dtype(), DType::f64);
  CHECK_EQ(t.model(t.x).dtype(), DType::f64);
}

TEST_CASE("precision: state loads in any mode") {
  Precision saved("fp16", {.scaler = amp::GradScaler({.init_scale = 4})});
  Precision same("fp16");
  same.load_state_dict(saved.state_dict());
  same.load_state_dict(Precision("bf16").state_dict());
  CHECK_EQ(same.scale(), 4);
  const Warnings warnings;
  Precision("bf16").load_state_dict(saved.state_dict());
  CHECK_EQ(warnings.seen.size(), 1);
}

TEST_CASE("precision: LBFGS converges in fp16 when its first evaluation overflows") {
  const Tensor w = parameter(zeros({2, 1}));
  optim::LBFGS lbfgs({w});
  Precision precision("fp16");
  const Tensor a = tensor({2, 0, 0, 1, 1, 1}, {3, 2});
  const StepReport report = precision.step(lbfgs, [&] {
    return mse_loss(matmul(a, w), tensor({60, -20, 10}, {3, 1}));
  });
  CHECK(report.applied());
  CHECK_LT(report.scale(), 65536);
  CHECK_CLOSE(values(w), {30, -20}, 2e-3);
}

TEST_CASE("precision: an optimizer that evaluates twice sees unscaled values and the same random numbers") {
  const Tensor w = parameter(full({1}, 3));
  TwoLooks optimizer(w);
  Precision precision("fp16");
  Values noise;
  precision.step(optimizer, [&] {
    noise.push_back(rand({}).item());
    return matmul(w, w);
  });
  CHECK_EQ(w.item(), 1);
  CHECK_GT(noise.size(), 2);  // the first tries overflowed
  CHECK_EQ(noise, Values(noise.size(), noise[0]));
  CHECK_NE(rand({}).item(), noise[0]);

  const StepReport report = precision.step(optimizer, [&] { return -log(1.5 - w); });  // NaN at the second look
  CHECK_EQ(report.skip_reason(), SkipReason::non_finite_loss);
  CHECK_EQ(values({w, optimizer.state_dict().at("state.0.looks")}), Values{1, 1});
}
