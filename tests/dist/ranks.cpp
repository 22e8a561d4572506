// Runs one scenario on every rank, for tests/dist/run. Usage: mpirun ranks SCENARIO
#include <mantissa.h>

#include <cmath>
#include <cstdio>
#include <thread>

using namespace mantissa;

namespace {

void require(bool holds, const std::string& what) {
  if (!holds) throw std::logic_error("FAILED: " + what);
}

Tensor flattened(const std::vector<StateDict>& states) {
  std::vector<Tensor> all;
  for (const StateDict& state : states) {
    for (const auto& [name, tensor] : state) all.push_back(flatten(tensor.detach().to(DType::f64)));
  }
  return concat(all);
}

void require_equal_everywhere(const dist::World& world, const Tensor& own, const std::string& what) {
  const Tensor first = clone(own);
  world.broadcast(first);
  require(all(first == own).item() != 0, what + " differs among the ranks");
}

/// Batches of 7 and of 3 are uneven, and leave a rank empty.
void matches_one_process(dist::World& world) {
  for (const std::string how : {"eager", "compiled", "by hand", "LBFGS", "compiled LBFGS"}) {
    auto train = [&](bool is_shared) {
      manual_seed(is_shared ? world.rank() : 0);  // joining must make up for this
      nn::Sequential model(nn::Linear(3, 300), nn::Tanh(), nn::Linear(300, how == "eager" ? 1000 : 10), nn::Tanh());
      amp::Precision precision("fp64");
      precision.setup(model);
      if (is_shared) world.join(precision, model);
      optim::Adam adam(model.parameters(), {.lr = 1e-2});
      optim::LBFGS lbfgs(model.parameters(), {.max_iter = 3});
      optim::Optimizer& optimizer = how.ends_with("LBFGS") ? static_cast<optim::Optimizer&>(lbfgs) : adam;
      auto loss = [&](const Tensor& x) { return mse_loss(model(x), sin(sum(x, 1, true))); };
      const auto compiled = precision.compile(optimizer, loss, {.clip_norm = 0.5});
      StateDict losses;
      for (const std::int64_t size : {8, 7, 3, 7}) {
        const Tensor whole = randn({size, 3}, DType::f64);
        const Tensor x = is_shared ? world.shard(whole) : whole;
        world.set_weight(static_cast<double>(x.size(0)));
        if (how == "by hand") {
          optimizer.zero_grad();
          precision.backward(loss(x));
        }
        const amp::StepReport report = how == "by hand" ? precision.step(optimizer)
                                       : how.starts_with("compiled")
                                           ? compiled(x)
                                           : precision.step(optimizer, [&] { return loss(x); }, {.clip_norm = 0.5});
        require(report.applied(), how + " applies");
        losses.set(std::to_string(losses.size()), tensor({report.loss(), report.grad_norm()}, DType::f64));
      }
      return flattened({model.state_dict(), losses});
    };
    const Tensor shared = train(true);
    const double difference = max(abs(shared - train(false))).item();
    require(difference < 1e-10, how + " matches one process");
    require_equal_everywhere(world, shared, how);
    if (world.rank() == 0) std::printf("%s: within %.1e\n", how.c_str(), difference);
  }
}

void replicas_stay_equal(dist::World& world) {
  for (const std::string mode : {"fp16", "fp16-true", "bf16-true", "fp8", "mxfp4", "nvfp4", "fp8-block"}) {
    for (const bool is_compiled : {false, true}) {
      manual_seed(world.rank());
      nn::Sequential model(nn::Linear(4, 8), nn::BatchNorm(8), nn::Dropout(0.5), nn::Linear(8, 2));
      amp::PrecisionOptions options{.weight_update = mode == "bf16-true" ? amp::WeightUpdate::stochastic
                                                                         : amp::WeightUpdate::master};
      if (mode.starts_with("fp16")) options.scaler = amp::GradScaler({.init_scale = 256});
      amp::Precision precision(mode, options);
      precision.setup(model);
      world.join(precision, model);
      world.set_weight(1 + world.rank());
      optim::Adam adam(model.parameters(),
                       {.lr = 1e-2, .moments = mode == "nvfp4" ? optim::Moments::block8 : optim::Moments::f32});
      auto loss = [&](const Tensor& x, const Tensor& gain) {
        return std::tuple(mean(square(model(x))) * gain, rand({}));
      };
      const auto compiled = precision.compile(adam, loss);
      for (int i = 0; i < 6; ++i) {
        const bool overflows = i == 2 && mode.starts_with("fp16");
        if (i == 4 && is_compiled) manual_seed(100 + world.rank());
        const Tensor x = randn({16 - 2 * world.rank(), 4});
        const Tensor gain = full({}, overflows && world.rank() == 1 ? 1e6 : 1);
        const amp::StepReport report =
            is_compiled ? compiled(x, gain) : precision.step(adam, [&] { return loss(x, gain); });
        require(report.skip_reason() == (overflows ? amp::SkipReason::overflow : amp::SkipReason::none),
                mode + " skips together");
        const Tensor own = report.outputs()[0];
        require(abs(world.sum(own) / world.size() - own).item() > 1e-6, "each rank has random numbers of its own");
      }
      if (!is_compiled) require_equal_everywhere(world, rand({1}), "the generator");
      {
        adam.zero_grad();
        const auto context = precision.forward_context();
        precision.backward(mean(square(model(randn({8, 4}) + world.rank()))));
        precision.step(adam);
      }
      require(precision.scale() == (mode.starts_with("fp16") ? 128 : 1), "one scale");
      require_equal_everywhere(world, flattened({model.state_dict(), adam.state_dict(), precision.state_dict()}), mode);
    }
  }
}

/// A rank has no loss, or uses a parameter that no other does, or throws; and all go on.
void survives_differences(dist::World& world) {
  const Tensor a = parameter(ones({}));
  const Tensor b = parameter(ones({}));
  amp::Precision precision("fp32");
  world.join(precision, {a, b});
  world.set_weight(1);
  optim::SGD sgd({a, b}, {.lr = 1});
  precision.step(sgd, [&] { return world.rank() == 1 ? 2 * a : Tensor(); });
  require(a.item() == -1 && !b.grad().defined(), "a rank with no loss counts for nothing");
  precision.step(sgd, [&] { return world.rank() == 1 ? b * world.size() : a * 0; });
  require(b.item() == 0, "a gradient that one rank has reaches all");
  require(precision.step(sgd, [] { return Tensor(); }).skip_reason() == amp::SkipReason::no_loss, "no loss anywhere");
  auto error_of = [](const std::function<void()>& action) -> std::string {
    try {
      action();
    } catch (const std::exception& error) {
      return error.what();
    }
    return "";
  };
  for (const bool sums : {false, true}) {
    auto failing = [&] {
      return world.rank() == 1 ? throw std::runtime_error("bad batch") : sums ? a * world.sum(b) : a;
    };
    require(error_of([&] {
              precision.step(sgd, failing);
            }).ends_with(world.rank() == 1 ? "bad batch" : "rank 1 failed: bad batch"),
            "all hear of a failure");
  }
  require(error_of([&] {
            precision.step(sgd, [&] { return a + b; }, {.clip_norm = world.rank() == 1 ? NAN : 0});
          }).ends_with("is NaN"),
          "and of bad options");
  optim::SGD stranger({parameter(ones({}))});
  require(error_of([&] { precision.step(stranger, [&] { return a + b; }); }).ends_with("World::join"),
          "a parameter must be joined");
  require(precision.step(sgd, [&] { return a + b; }).applied() && a.item() == -2, "and go on");
  if (world.rank() == 1) sgd.step();
  require(error_of([&] { precision.step(sgd, [&] { return a + b; }); }).find("step counts") != std::string::npos,
          "a rank that is ahead is noticed");
}

}  // namespace

int main(int argc, char** argv) {
  const std::string scenario = argc > 1 ? argv[1] : "";
  try {
    dist::World world;
    if (scenario == "train") {
      matches_one_process(world);
      replicas_stay_equal(world);
      survives_differences(world);
    }
    if (scenario == "throw" && world.rank() == 1) throw std::runtime_error("the disk is gone");
    if (scenario == "stuck" && world.rank() == 1) throw std::runtime_error("the disk is gone");
    if (scenario == "stuck") std::this_thread::sleep_for(std::chrono::hours(1));
    if (scenario == "return" && world.rank() == 1) return 0;
    if (scenario == "crash" && world.rank() == 1) std::_Exit(3);
    if (scenario == "call" && world.rank() == 1) world.broadcast(ones({1}));
    world.sum(ones({scenario == "shape" ? 1 + world.rank() : 1}));
    if (world.rank() == 0) std::printf("%d ranks agree\n", world.size());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
