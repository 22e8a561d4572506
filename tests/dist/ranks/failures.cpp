// One rank does something else than the others, and nothing hangs.
#include <cmath>
#include <thread>

#include "ranks.h"
#include "tensor/tap.h"

namespace {

/// A rank has no loss, or uses a parameter that no other does, or throws; and all go on.
void survive_differences(const Run& run) {
  dist::World& world = run.world;
  const Tensor a = parameter(ones({}, {}, run.device)), b = parameter(ones({}, {}, run.device));
  amp::Precision precision("fp32");
  world.join(precision, {a, b});
  world.set_weight(1);
  optim::SGD sgd({a, b}, {.lr = 1});
  precision.step(sgd, [&] { return run.is_odd() ? 2 * a : Tensor(); });
  expect(a.item() == -1 && !b.grad().defined(), "a rank with no loss counts for nothing");
  precision.step(sgd, [&] { return run.is_odd() ? b * world.size() : a * 0; });
  expect(b.item() == 0, "a gradient that one rank has reaches all");
  expect(precision.step(sgd, [] { return Tensor(); }).skip_reason() == amp::SkipReason::no_loss, "no loss anywhere");

  const auto compiled = precision.compile(sgd, [&] { return run.is_odd() ? b * world.size() : a * 0; });
  for (int i = 1; i <= 4; ++i) {
    compiled();
    expect(a.item() == -1 && b.item() == -i, "programs that use other parameters agree");
  }
  const std::int64_t recordings = compiled.recordings();
  world.set_weight(0);
  expect(compiled().skip_reason() == amp::SkipReason::no_loss && b.item() == -4, "no weight anywhere");
  world.set_weight(1);
  expect(compiled().applied() && compiled.recordings() == recordings + 1, "a program serves again");

  for (const bool sums : {false, true}) {
    auto failing = [&] { return run.is_odd() ? throw std::runtime_error("bad batch") : sums ? a * world.sum(b) : a; };
    expect_error(run.is_odd() ? "bad batch" : "failed: bad batch", [&] { precision.step(sgd, failing); });
  }
  expect_error("bad batch",
               [&] { precision.compile(sgd, [&] { return run.is_odd() ? throw Error("bad batch") : a; })(); });
  expect_error("is NaN", [&] { precision.step(sgd, [&] { return a + b; }, {.clip_norm = run.is_odd() ? NAN : 0}); });
  optim::SGD stranger({parameter(ones({}))});
  expect_error("World::join", [&] { precision.step(stranger, [&] { return a + b; }); });
  expect(precision.step(sgd, [&] { return a + b; }).applied() && a.item() == -2, "and go on");
  if (world.size() == 1) return;

  auto step = [&](const amp::StepOptions& options) {
    return precision.step(
        sgd, [&] { return a + b; }, options);
  };
  expect_error("the step's options", [&] { step({.clip_norm = run.is_odd() ? 1.0 : 2.0}); });
  error_of([&] { step({.on_gradients = [&] { expect(!run.is_odd(), "bad hook"); }}); });
  expect_error("step counts", [&] { step({}); });
  if (run.is_odd()) sgd.step();
  expect(step({}).applied(), "a rank can catch up");
  if (run.is_odd()) sgd.step();
  expect_error("step counts", [&] { step({}).loss(); });
}

/// As that of a batch norm over all the ranks would.
void meet_in_backward(const Run& run) {
  const Function mean_over_ranks{
      .forward = [](FunctionContext&, const std::vector<Tensor>& x) { return x[0] * 1; },
      .backward = [&](const FunctionContext&,
                      const Tensor& grad) { return std::vector{run.world.sum(grad) / run.world.size()}; }};
  const Tensor a = parameter(ones({5000}, {}, run.device)), b = parameter(ones({5000}, {}, run.device));
  amp::Precision precision("fp32");
  run.world.join(precision, {a, b});
  optim::SGD sgd({a, b}, {.lr = 0.5});
  precision.step(sgd, [&] { return sum(mean_over_ranks({a}) * b); });
  expect(abs(a[0] - 0.5).item() < 1e-6 && abs(b[0] - 0.5).item() < 1e-6, "a Function may meet the ranks in backward");
}

/// Lists the kernel calls, and can make one of them throw, up to where the ranks exchange their figures.
struct Saboteur final : detail::Tap {
  void intercept(const detail::Call& call, detail::Backend& device) override {
    if (std::ranges::count(names, "all_gather") == 0 && std::ssize(names) == fails_at) {
      fails_at = -1;
      throw Error("sabotage");
    }
    names.push_back(detail::kernel_name(call));
    pass(call, device);
  }
  std::vector<std::string> names;
  std::int64_t fails_at = -1;
};

void survive_any_kernel(const Run& run, bool is_compiled, bool is_sharded) {
  dist::World& world = run.world;
  nn::Sequential model(nn::Linear(64, 64), nn::BatchNorm(64), nn::Linear(64, 64));
  model.to(run.device);
  amp::Precision precision("fp32");
  world.join(precision, model);
  optim::Adam adam(model.parameters());
  if (is_sharded) world.shard_optimizer(adam);
  const Tensor x = randn({2, 64}, {}, run.device) * (1 + world.rank()), labels = zeros({2}, DType::i64, run.device);
  auto loss = [&](const Tensor& y) { return cross_entropy(model(x), y); };
  const auto compiled = precision.compile(adam, loss);
  auto step = [&](const Tensor& y) {
    return is_compiled ? compiled(y) : precision.step(adam, [&] { return loss(y); });
  };
  step(labels);

  std::vector<std::string> names;
  {
    const Saboteur listener;
    step(labels);
    names = listener.names;
  }
  const auto exchange = std::ranges::find(names, is_sharded ? "reduce_scatter" : "all_reduce");
  expect(std::count(exchange, names.end(), "matmul") > 0, "the first bucket starts before backward ends");

  const Tensor before = flattened({model.state_dict(), adam.state_dict()});
  const Tensor calls = full({}, std::ranges::find(names, "all_gather") - names.begin());
  world.broadcast(calls);
  for (std::int64_t at = 0; static_cast<double>(at) < calls.item(); at += run.device.is_cuda() ? 11 : 1) {
    Saboteur saboteur;
    if (run.is_odd()) saboteur.fails_at = at;
    expect_error("sabotage", [&] { step(labels); });
  }
  // A GPU finds a bad label late. All skip meanwhile, and all throw if the rank hears of it in a step.
  const Tensor bad = labels + (run.is_odd() ? 99 : 0);
  const std::string error = error_of([&] { expect(!step(bad).applied(), "a bad label skips"); });
  expect(error.find("99") != std::string::npos || (error.empty() && run.device.is_cuda() && !run.is_odd()),
         "a bad label is found, but got " + error);
  expect(all(before == flattened({model.state_dict(), adam.state_dict()})).item() != 0,
         "a failed step changes nothing");
  expect(step(labels).applied(), "the ranks go on after a failure");
  run.require_equal_everywhere(flattened({model.state_dict(), adam.state_dict()}), "the state after failures");
}

[[maybe_unused]] const bool has_failures =
    add_scenario("failures",
                 [](const Run& run) {
                   survive_differences(run);
                   meet_in_backward(run);
                   for (const int way : {0, 1, 2, 3}) survive_any_kernel(run, way % 2 == 1, way >= 2);
                 }) &&
    add_scenario("throw", [](const Run& run) { expect(!run.is_odd(), "the disk is gone"); }) &&
    add_scenario("stuck",
                 [](const Run& run) {
                   expect(!run.is_odd(), "the disk is gone");
                   std::this_thread::sleep_for(std::chrono::hours(1));
                 }) &&
    add_scenario("return",
                 [](const Run& run) {
                   if (!run.is_odd()) run.world.sum(ones({1}));  // so the odd one leaves a meeting early
                 }) &&
    add_scenario("crash",
                 [](const Run& run) {
                   if (run.is_odd()) std::_Exit(3);
                 }) &&
    add_scenario("call",
                 [](const Run& run) {
                   if (run.is_odd()) run.world.broadcast(ones({1}));
                 }) &&
    add_scenario("shape", [](const Run& run) { run.world.sum(ones({1 + run.world.rank()})); });

}  // namespace
