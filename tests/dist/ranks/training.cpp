// Ranks train as one process does, and stay equal to the bit.
#include <cstdio>

#include "ranks.h"

namespace {

/// Batches of 7 and of 3 are uneven, and leave a rank empty. The last ones repeat, so that a GPU gets to its graph.
Tensor trained(const Run& run, const std::string& how, bool is_shared) {
  auto has = [&](const char* word) { return how.find(word) != std::string::npos; };
  dist::World& world = run.world;
  const Device device = is_shared ? run.device : Device::cpu();
  manual_seed(is_shared ? world.rank() : 0);  // joining must make up for this
  const std::int64_t width = has("wide") ? 1000 : 67;
  nn::Sequential model(nn::Conv2d(8, 8, 2), nn::Flatten(), nn::Linear(8, width), nn::Tanh(), nn::Linear(width, 63));
  model.to(device);
  amp::Precision precision("fp64");
  precision.setup(model);
  if (is_shared) world.join(precision, model);
  optim::AdamW adam(model.parameters(), {.lr = 1e-2});
  optim::SGD sgd(model.parameters(), {.lr = 1e-1, .momentum = 0.9});
  optim::LBFGS lbfgs(model.parameters(), {.max_iter = 2});
  optim::Optimizer& optimizer = has("LBFGS") ? static_cast<optim::Optimizer&>(lbfgs)
                                : has("SGD") ? static_cast<optim::Optimizer&>(sgd)
                                             : adam;
  if (is_shared && has("sharded")) world.shard_optimizer(optimizer);
  amp::StepOptions options{.clip_norm = 0.5};
  if (has("hook"))
    options.on_gradients = [&] { model.parameters()[2].grad() *= world.sum(ones({})).item() / world.size() * 2; };
  if (has("micro")) options.micro_batches = {1, 3, 0};
  auto part = [&](std::int64_t index, const Tensor& x) {
    return mean(square(model(x * (index + 1)) - sin(sum(flatten(x, 1), 1, true))));
  };
  const auto compiled = precision.compile(optimizer, part, options);
  std::optional<amp::Watch> watch;  // which makes the steps of one rank eager
  if (is_shared && has("watched") && run.is_odd()) watch.emplace(model);

  StateDict figures;
  for (const std::int64_t size : {8, 3, 7, 7, 7, 7}) {
    const Tensor whole = randn({size, 8, 2, 2}, DType::f64);
    const Tensor x = (is_shared ? world.shard(whole) : whole).to(device);
    world.set_weight(static_cast<double>(x.size(0)));
    if (has("by hand")) {
      optimizer.zero_grad();
      precision.backward(part(0, x));
    }
    const amp::StepReport report = has("by hand") ? precision.step(optimizer, options)
                                   : has("compiled")
                                       ? compiled(x)
                                       : precision.step(
                                             optimizer, [&](std::int64_t i) { return part(i, x); }, options);
    expect(report.applied(), how + " applies");
    figures.set(std::to_string(figures.size()), tensor({report.loss(), report.grad_norm()}, DType::f64));
  }
  return flattened({model.state_dict(), figures, has("LBFGS") ? StateDict() : optimizer.state_dict()});
}

void match_one_process(const Run& run, const std::vector<std::string>& ways) {
  for (const std::string& how : ways) {
    const Tensor shared = trained(run, how, true);
    const double difference = max(abs(shared - trained(run, how, false))).item();
    expect(difference < 1e-10, how + " matches one process");
    run.require_equal_everywhere(shared, how);
    if (run.world.rank() == 0) std::printf("%s: within %.1e\n", how.c_str(), difference);
  }
}

void stay_equal(const Run& run, const std::string& mode, bool is_compiled, bool is_sharded) {
  dist::World& world = run.world;
  const std::string what = mode + (is_compiled ? ", compiled" : "") + (is_sharded ? ", sharded" : "");
  manual_seed(world.rank());
  nn::Sequential model(nn::Linear(4, 16), nn::BatchNorm(16), nn::Dropout(0.5), nn::Linear(16, 2));
  model.to(run.device);
  amp::PrecisionOptions options{.weight_update =
                                    mode == "bf16-true" ? amp::WeightUpdate::stochastic : amp::WeightUpdate::master};
  if (mode.starts_with("fp16")) options.scaler = amp::GradScaler({.init_scale = 256});
  amp::Precision precision(mode, options);
  precision.setup(model);
  world.join(precision, model);
  world.set_weight(1 + world.rank());
  optim::Adam adam(model.parameters(),
                   {.lr = 1e-2, .moments = mode == "nvfp4" ? optim::Moments::block8 : optim::Moments::f32});
  if (is_sharded) world.shard_optimizer(adam);
  auto loss = [&](const Tensor& x, const Tensor& gain) {
    return std::tuple(mean(square(model(x))) * gain, rand({}, {}, run.device));
  };
  const auto compiled = precision.compile(adam, loss);
  for (int i = 0; i < 6; ++i) {
    const bool overflows = i == 3 && mode.starts_with("fp16");
    if (i == 4 && is_compiled) manual_seed(100 + world.rank());
    const Tensor x = randn({16 - world.rank(), 4}, {}, run.device);
    const Tensor gain = full({}, overflows && run.is_odd() ? 1e6 : 1, {}, run.device);
    const Tensor before = flattened({model.state_dict()});
    const amp::StepReport report =
        is_compiled ? compiled(x, gain) : precision.step(adam, [&] { return loss(x, gain); });
    expect(report.skip_reason() == (overflows ? amp::SkipReason::overflow : amp::SkipReason::none),
           what + " skips together");
    expect((all(before == flattened({model.state_dict()})).item() != 0) == overflows,
           what + " changes unless it skips");
    const Tensor own = report.outputs()[0];
    expect(world.size() == 1 || abs(world.sum(own) / world.size() - own).item() > 1e-6,
           "each rank has random numbers of its own");
  }
  expect(compiled.recordings() == (is_compiled ? 1 : 0), what + " is recorded once");
  if (!is_compiled) run.require_equal_everywhere(rand({1}), "the generator");
  {
    adam.zero_grad();
    const auto context = precision.forward_context();
    precision.backward(mean(square(model(randn({8, 4}, {}, run.device) + world.rank()))));
    precision.step(adam);
  }
  expect(precision.scale() == (mode.starts_with("fp16") ? 128 : 1), "one scale");
  run.require_equal_everywhere(flattened({model.state_dict(), adam.state_dict(), precision.state_dict()}), what);
}

void stay_equal_in(const Run& run, const std::vector<std::string>& modes) {
  for (const std::string& mode : modes) {
    for (const int way : {0, 1, 2, 3}) stay_equal(run, mode, way % 2 == 1, way >= 2);
  }
}

[[maybe_unused]] const bool has_training =
    add_scenario("train",
                 [](const Run& run) {
                   match_one_process(run, {"eager", "compiled", "sharded eager", "sharded compiled"});
                   stay_equal_in(run, {"fp16"});
                 }) &&
    add_scenario("variants",
                 [](const Run& run) {
                   match_one_process(
                       run, {"by hand", "sharded by hand", "LBFGS", "compiled LBFGS", "sharded SGD", "sharded hook",
                             "sharded compiled hook", "micro", "sharded compiled micro", "sharded compiled watched"});
                   if (!run.device.is_cuda()) match_one_process(run, {"wide", "wide sharded compiled"});
                 }) &&
    add_scenario("modes", [](const Run& run) {
      stay_equal_in(run, {"fp16-true", "bf16-true", "fp8", "nvfp4"});
      if (!run.device.is_cuda()) stay_equal_in(run, {"mxfp4", "fp8-block"});
    });

}  // namespace
