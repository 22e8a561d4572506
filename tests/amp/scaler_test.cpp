#include "support/testing.h"

namespace {

struct Loop {
  explicit Loop(const amp::GradScalerOptions& options) : scaler(options) {}

  /// One step whose loss is `loss` and whose gradient is `slope`. Returns the scale afterwards.
  double step(double slope, double loss = 0) {
    sgd.zero_grad();
    const Tensor scaled = scaler.scale(sum(w - w.detach()) + loss);
    scaled.backward(full({}, slope));
    scaler.step(sgd);
    scaler.update();
    return scaler.get_scale();
  }

  Tensor w = parameter(zeros({1}));
  optim::SGD sgd{{w}, {.lr = 1}};
  amp::GradScaler scaler;
};

}  // namespace

TEST_CASE("scaler: grows, backs off, and keeps within its bounds") {
  Loop loop({.init_scale = 8, .growth_interval = 2, .min_scale = 4, .max_scale = 16});
  Values scales;
  for (const double slope : {1.0, 1.0, 1.0, 1.0, 1.0, HUGE_VAL, 1.0, HUGE_VAL, HUGE_VAL, 1.0, 1.0})
    scales.push_back(loop.step(slope));
  CHECK_EQ(scales, Values{8, 16, 16, 16, 16, 8, 8, 4, 4, 4, 8});
  CHECK_EQ(loop.w.item(), -8);
  CHECK_EQ(loop.sgd.step_count(), 8);
}

TEST_CASE("scaler: hysteresis, a fixed scale, and a disabled scaler") {
  Loop patient({.init_scale = 8, .hysteresis = 2});
  CHECK_EQ(Values{patient.step(NAN), patient.step(1), patient.step(NAN), patient.step(NAN), patient.step(NAN)},
           Values{8, 8, 8, 4, 2});

  Loop fixed({.init_scale = 8, .growth_interval = 1, .dynamic = false});
  CHECK_EQ(Values{fixed.step(NAN), fixed.step(1), fixed.w.item()}, Values{8, 8, -1});

  Loop off({.enabled = false});
  CHECK_EQ(Values{off.step(2), off.w.item()}, Values{1, -2});
  CHECK(off.scaler.state_dict().empty());
}

TEST_CASE("scaler: a NaN loss never lowers the scale, and in the end names the forward pass") {
  Loop loop({});
  for (int i = 0; i < 99; ++i) loop.step(1, NAN);
  CHECK_ERROR(loop.step(1, NAN), "100 steps", "forward pass");
  CHECK_EQ(Values{loop.w.item(), loop.step(1), loop.w.item()}, Values{0, 65536, -1});
}

TEST_CASE("scaler: a finite gradient that overflows when unscaled skips the step") {
  Loop loop({.init_scale = 0.25});
  loop.scaler.scale(sum(loop.w) * 1e38 * 8).backward();
  REQUIRE(std::isfinite(loop.w.grad().item()));
  loop.scaler.step(loop.sgd);
  CHECK_EQ(loop.w.item(), 0);
}

TEST_CASE("scaler: an unscaled gradient is never stored in f16") {
  const Tensor w = parameter(ones({1}, DType::f16));
  optim::SGD sgd({w});
  amp::GradScaler scaler;
  scaler.scale(sum(w.to(DType::f32)) * 0x1p-30).backward();
  scaler.unscale(sgd);
  CHECK_EQ(w.grad().item(), 0x1p-30);
}

TEST_CASE("scaler: optimizers that share it skip on their own, and it adjusts once") {
  const Tensor a = parameter(zeros({1}));
  const Tensor b = parameter(zeros({1}));
  optim::SGD first({a}, {.lr = 1});
  optim::SGD second({b}, {.lr = 1});
  amp::GradScaler scaler;
  scaler.scale(a + b * 1e38).backward();
  scaler.step(first);
  scaler.step(second);
  scaler.update();
  CHECK_EQ(Values{a.item(), b.item(), scaler.get_scale()}, Values{-1, 0, 32768});
}

TEST_CASE("scaler: calls in a wrong order say the right one") {
  Loop loop({});
  amp::GradScaler& scaler = loop.scaler;
  CHECK_ERROR(scaler.update(), "no optimizer has stepped", "The order is");
  CHECK_ERROR(scaler.step(loop.sgd), "no loss has been scaled");
  const Tensor scaled = scaler.scale(sum(loop.w));
  CHECK_ERROR(scaler.step(loop.sgd), "has a gradient");
  scaled.backward();
  scaler.unscale(loop.sgd);
  CHECK_ERROR(scaler.unscale(loop.sgd), "already been unscaled");
  CHECK_ERROR(scaler.scale(sum(loop.w)), "added to unscaled");
  scaler.step(loop.sgd);
  CHECK_ERROR(scaler.step(loop.sgd), "already stepped");
  CHECK_ERROR(scaler.unscale(loop.sgd), "already stepped");
  scaler.update();
  CHECK_EQ(loop.w.item(), -1);

  optim::LBFGS lbfgs({loop.w});
  CHECK_ERROR(scaler.step(lbfgs), "LBFGS", "Precision::step");
  CHECK_ERROR(amp::GradScaler({.init_scale = 0}), "scale 0");
  CHECK_ERROR(amp::GradScaler({.growth_factor = 1}), "growth_factor");
  CHECK_ERROR(amp::GradScaler({.backoff_factor = 1}), "backoff_factor");
}

TEST_CASE("scaler: state") {
  Loop loop({.init_scale = 8, .growth_factor = 4, .growth_interval = 2});
  loop.step(1);
  StateDict state = loop.scaler.state_dict();
  CHECK_EQ(values({state.at("scale"), state.at("growth_factor"), state.at("backoff_factor"),
                   state.at("growth_interval"), state.at("_growth_tracker")}),
           Values{8, 4, 0.5, 2, 1});
  CHECK_EQ(state.size(), 5);
  Loop resumed({});
  resumed.scaler.load_state_dict(state);
  state.set("scale", full({}, NAN));
  CHECK_ERROR(resumed.scaler.load_state_dict(state), "scale");
  CHECK_EQ(resumed.step(1), 32);
}
