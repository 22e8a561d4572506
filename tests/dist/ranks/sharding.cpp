// What a sharded optimizer holds, and its checkpoints.
#include <cstdio>

#include "ranks.h"

namespace {

struct Training {
  Training(const Run& its_run, const std::string& mode, const amp::PrecisionOptions& options = {},
           optim::Moments moments = optim::Moments::f32, bool joins = true)
      : run(its_run),
        precision(mode, options),
        adam(model.parameters(), {.lr = 1e-2, .moments = moments}),
        is_joined(joins) {
    model.to(run.device);
    precision.setup(model);
    if (joins) run.world.join(precision, model);
  }
  Training& sharded() { return run.world.shard_optimizer(adam), *this; }
  Training& train(int steps) {
    for (int i = 0; i < steps; ++i) {
      const Tensor whole = randn({12, 35}, DType::f64), x = (is_joined ? run.world.shard(whole) : whole).to(run.device);
      run.world.set_weight(static_cast<double>(x.size(0)));
      expect(step(x.to(precision.name() == "fp64" ? DType::f64 : DType::f32)).applied(), "a step applies");
    }
    return *this;
  }
  std::vector<io::Part> parts() { return {{"model", model}, {"adam", adam}, {"precision", precision}}; }
  Tensor state() const { return flattened({model.state_dict(), adam.state_dict(), precision.export_weights(model)}); }

  const Run& run;
  nn::Sequential model = (manual_seed(0), nn::Sequential(nn::Linear(35, 130), nn::Tanh(), nn::Linear(130, 3)));
  amp::Precision precision;
  optim::AdamW adam;
  bool is_joined;
  std::function<amp::StepReport(const Tensor&)> step =
      precision.compile(adam, [this](const Tensor& x) { return mean(square(model(x) - 1)); });
};

bool are_equal(const Tensor& a, const Tensor& b) { return a.shape() == b.shape() && all(a == b).item() != 0; }

void resume_to_the_bit(const Run& run, const std::string& mode, amp::WeightUpdate update, optim::Moments moments) {
  const amp::PrecisionOptions options{.weight_update = update};
  Training first(run, mode, options, moments);
  first.sharded().train(2);
  io::save_checkpoint(run.file, first.parts());
  const Tensor saved = first.state(), end = first.train(2).state();

  Training whole(run, mode, options, moments), second(run, mode, options, moments);
  io::load_checkpoint(run.file, whole.parts());
  expect(are_equal(whole.state(), saved), mode + ": the file loads without sharding");
  expect(are_equal(whole.sharded().train(2).state(), end), mode + ": an optimizer can be sharded after its load");
  second.sharded().train(1);  // so that it has a program
  io::load_checkpoint(run.file, second.parts());
  expect(are_equal(second.train(2).state(), end), mode + ": a run resumes to the bit");
}

void hold_a_share(const Run& run) {
  auto bytes_of_state = [&](bool is_sharded) {
    nn::Linear model(128, 130);
    model.to(run.device);
    amp::Precision precision("bf16-true", {.weight_update = amp::WeightUpdate::master});
    auto in_use = [&] { return static_cast<double>(memory_stats(run.device).in_use); };
    const double before = in_use() - 2 * 129 * 130;  // the weights, once they are in bf16
    precision.setup(model);
    run.world.join(precision, model);
    optim::AdamW adam(model.parameters());
    if (is_sharded) run.world.shard_optimizer(adam);
    precision.step(adam, [&] { return mean(model(ones({1, 128}, {}, run.device))); });
    adam.zero_grad();
    return in_use() - before;
  };
  const double share = bytes_of_state(true) / bytes_of_state(false);
  expect(share * run.world.size() < 1.2, "a rank holds its share, but has " + std::to_string(share));
  if (run.is_odd()) std::printf("the largest share of the state: %.3f\n", share);
}

/// Updates that are too small for bf16 add up, whichever optimizer makes them, and the masters follow loads and swaps.
void keep_masters(const Run& run) {
  nn::Linear model(600, 1, {.bias = false});
  nn::init::constant_(model.weight(), 1);
  model.to(run.device);
  amp::Precision precision("bf16-true", {.weight_update = amp::WeightUpdate::master});
  precision.setup(model);
  run.world.join(precision, model);
  optim::Adam sharded(model.parameters(), {.lr = 1e-4}), whole(model.parameters(), {.lr = 1e-4});
  optim::Adam blocks(model.parameters(), {.lr = 1e-4, .moments = optim::Moments::block8});
  for (optim::Adam* adam : {&sharded, &blocks}) run.world.shard_optimizer(*adam);
  const optim::Ema ema(sharded);
  auto step = [&](optim::Adam& adam) { precision.step(adam, [&] { return sum(model.weight()); }); };
  auto is_at = [&](double value) {
    return max(abs(flattened({precision.export_weights(model)}) - value)).item() < 2e-5;
  };
  for (optim::Adam* adam : {&sharded, &whole, &blocks, &sharded}) step(*adam);
  expect(is_at(1 - 4e-4), "masters pass from one optimizer to another");
  {
    const optim::Ema::Swap swap = ema.swap_in();
    expect(is_at(1), "a swap replaces the masters");
  }
  const StateDict best = precision.export_weights(model);
  step(sharded);
  model.load_state_dict(best);
  step(sharded);
  expect(is_at(1 - 5e-4), "a load replaces the masters");
}

/// The user's code can run in three places between the exchange and the update. Wherever it throws on one rank, no rank
/// updates its part, and the run goes on as if that step had not been tried.
void update_all_or_nothing(const Run& run, const std::string& place, bool is_compiled) {
  struct Descent : optim::Optimizer {
    Descent(const Tensor& w, std::function<void()> after) : Optimizer({w}, 0.1), after_update(std::move(after)) {}
    void update() override {
      parameters()[0] -= current_lr() * parameters()[0].grad();
      after_update();
    }
    std::function<void()> after_update;
  };
  auto weights_after = [&](const std::vector<bool>& failures) {
    bool fails = false;
    auto reach = [&](const std::string& here) { expect(!(fails && here == place && run.is_odd()), "bad " + here); };
    manual_seed(0);
    nn::Linear model(35, 3);
    model.to(run.device);
    optim::Adam adam({model.parameters()[0]});
    Descent descent(model.parameters()[1], [&] { reach("optimizer"); });
    const amp::Optimizers optimizers = place == "optimizer" ? amp::Optimizers{adam, descent} : amp::Optimizers(adam);
    amp::Precision precision("bf16-true");
    precision.setup(model);
    run.world.join(precision, model);
    run.world.shard_optimizer(adam);
    auto loss = [&] { return mean(square(model(full({1, 35}, run.world.rank() + 1, {}, run.device)))); };
    amp::StepOptions options;
    if (place == "hook") options.on_gradients = [&] { reach("hook"); };
    auto compiled = precision.compile(optimizers, loss, options);
    auto step = [&] { is_compiled ? compiled() : precision.step(optimizers, loss, options); };
    step();
    if (place == "schedule") {  // it comes when a program has been recorded without it
      adam.set_schedule([&](const Tensor& steps) {
        reach("schedule");
        return 1 / (steps + 1);
      });
    }
    for (const bool failure : failures) {
      fails = failure;
      fails ? expect_error("bad " + place, step) : step();
    }
    const StateDict weights = precision.export_weights(model);
    return concat({flatten(weights.at("weight")), weights.at("bias")});
  };
  const Tensor undisturbed = weights_after({false, false});
  expect(are_equal(weights_after({true, false, true, false}), undisturbed), "a bad " + place + " leaves no trace");
}

void refuse_misuse(const Run& run) {
  Training training(run, "fp32");
  training.sharded();
  for (int steps = 0; steps < 2 && run.world.size() > 1; ++steps) {
    expect_error("all must make the same calls",
                 [&] { run.is_odd() ? io::save_checkpoint(run.file, training.parts()) : void(training.train(1)); });
    manual_seed(0);
    training.train(1);
    expect_error("one file",
                 [&] { io::save_checkpoint(run.file + std::to_string(run.world.rank()), training.parts()); });
  }
  expect_error("no-folder", [&] { io::save_checkpoint(run.file + "/no-folder/run", training.parts()); });
  expect_error("it is sharded", [&] { training.adam.step(); });
  optim::LBFGS lbfgs(training.model.parameters());
  expect_error("only SGD, Adam and AdamW", [&] { run.world.shard_optimizer(lbfgs); });

  const StateDict older = training.adam.state_dict();
  training.train(1);
  expect(!training.model.parameters()[0].grad().defined(), "no half-summed gradient is left");
  if (run.is_odd()) training.adam.load_state_dict(older);
  if (run.world.size() > 1) expect_error("step counts", [&] { io::save_checkpoint(run.file, training.parts()); });
}

[[maybe_unused]] const bool has_sharding =
    add_scenario("sharding",
                 [](const Run& run) {
                   resume_to_the_bit(run, "bf16-true", amp::WeightUpdate::master, optim::Moments::f32);
                   resume_to_the_bit(run, "bf16-true", amp::WeightUpdate::kahan, optim::Moments::bf16);
                   resume_to_the_bit(run, "bf16-true", amp::WeightUpdate::stochastic, optim::Moments::block8);
                   hold_a_share(run);
                   keep_masters(run);
                   for (const char* place : {"hook", "schedule", "optimizer"})
                     for (const bool is_compiled : {false, true}) update_all_or_nothing(run, place, is_compiled);
                   refuse_misuse(run);
                 }) &&
    add_scenario("save",
                 [](const Run& run) {
                   Training training(run, "fp64");
                   io::save_checkpoint(run.file, training.sharded().train(2).parts());
                 }) &&
    add_scenario("resume", [](const Run& run) {  // from the file of another number of ranks
      const Tensor alone = Training(run, "fp64", {}, optim::Moments::f32, false).train(4).state();
      Training training(run, "fp64");
      io::load_checkpoint(run.file, training.sharded().parts());
      expect(max(abs(training.train(2).state() - alone)).item() < 1e-10, "the resumed run matches one process");
    });

}  // namespace
