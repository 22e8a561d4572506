#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "scratch.h"

namespace {

/// The layers draw their weights in the order of the stored checkpoint's, whatever the compiler.
nn::Sequential seeded_model(std::uint64_t seed) {
  manual_seed(seed);
  const nn::Linear last(3, 1);
  return nn::Sequential(nn::Linear(2, 3), nn::Tanh(), last);
}

struct Run {
  Run(const std::string& mode, const std::string& kind, std::uint64_t seed, bool has_norm = false)
      : model(seeded_model(seed)),
        precision(mode, {.weight_update = kind == "SGD" ? amp::WeightUpdate::stochastic : amp::WeightUpdate::master}) {
    if (has_norm) model.push_back(nn::Sequential(nn::BatchNorm(1), nn::Dropout(0.2)));
    precision.setup(model);
    if (kind == "Adam") optimizer = std::make_unique<optim::Adam>(model.parameters());
    if (kind == "SGD")
      optimizer = std::make_unique<optim::SGD>(model.parameters(), optim::SGDOptions{.lr = 0.1, .momentum = 0.9});
    if (kind == "AdamW") optimizer = std::make_unique<optim::AdamW>(model.parameters());
    if (kind == "LBFGS")
      optimizer = std::make_unique<optim::LBFGS>(model.parameters(), optim::LBFGSOptions{.max_iter = 2});
    optimizer->set_schedule(optim::cosine(30));
  }

  void train_to(int last) {
    for (; step < last; ++step) {
      precision.step(*optimizer, [&] {
        const Tensor x = randn({8, 2});
        return mse_loss(model(x), rand({8, 1}));
      });
    }
  }
  std::vector<io::Part> parts() {
    return {{"model", model}, {"optimizer", *optimizer}, {"precision", precision}, {"step", step}};
  }
  auto state() const {
    return std::tuple(values(model.state_dict()), values(optimizer->state_dict()), values(precision.state_dict()),
                      step);
  }

  nn::Sequential model;
  amp::Precision precision;
  std::unique_ptr<optim::Optimizer> optimizer;
  int step = 0;
};

}  // namespace

TEST_CASE("checkpoint: 20 steps are the same bits as 10 in another process, and 10 more") {
  const Scratch scratch;
  for (const std::string& mode : all_modes) {
    for (const char* kind : {"SGD", "Adam", "AdamW", "LBFGS"}) {
      INFO(mode, " with ", std::string(kind));
      if (const pid_t child = fork(); child == 0) {
        Run first(mode, kind, 0, true);
        first.train_to(10);
        io::save_checkpoint(scratch.file, first.parts());
        _exit(0);
      } else {
        waitpid(child, nullptr, 0);
      }
      Run resumed(mode, kind, 99, true);
      io::load_checkpoint(scratch.file, resumed.parts());
      CHECK_EQ(resumed.step, 10);
      resumed.train_to(20);
      Run whole(mode, kind, 0, true);
      whole.train_to(20);
      CHECK(resumed.state() == whole.state());
    }
  }
}

TEST_CASE("checkpoint: the user's own values, and only some of the parts") {
  const Scratch scratch;
  const int64_t large = INT64_MAX;
  io::save_checkpoint(scratch.file,
                      {{"count", large}, {"best", 0.1}, {"note", std::string("é\0x", 4)}, {"table", arange(3)}});
  int64_t count = 0;
  double best = 0;
  std::string note;
  const Tensor table = zeros({3}, DType::i64);
  const Values next = values(rand({2}));
  io::load_checkpoint(scratch.file, {{"count", count}, {"note", note}});
  CHECK_NE(values(rand({2})), next);
  io::load_checkpoint(scratch.file, {{"table", table}, {"count", count}, {"best", best}, {"note", note}});
  CHECK_EQ(values(rand({2})), next);
  CHECK(std::tuple(count, best, note, values(table)) ==
        std::tuple(large, 0.1, std::string("é\0x", 4), Values{0, 1, 2}));

  int small = 0;
  CHECK_ERROR(io::load_checkpoint(scratch.file, {{"count", small}}), "count", "does not fit");
  CHECK_ERROR(io::load_checkpoint(scratch.file, {{"best", count}}), "best", "another kind");
  CHECK_ERROR(io::load_checkpoint(scratch.file, {{"count", large}}), "const");
  CHECK_ERROR(io::save_checkpoint(scratch.file, {{"a.b", 1}}), "dot");
  CHECK_ERROR(io::save_checkpoint(scratch.file, {{"a", 1}, {"a", 2}}), "two parts");
}

TEST_CASE("checkpoint: loading is all or nothing, and names every problem") {
  const Scratch scratch;
  Run saved("fp16-true", "AdamW", 0);
  saved.train_to(5);
  io::save_checkpoint(scratch.file, saved.parts());
  Run run("fp16-true", "AdamW", 1);
  run.train_to(3);
  const auto before = run.state();

  nn::Sequential other(nn::Linear(2, 4), nn::Linear(4, 1));
  std::vector<io::Part> parts = run.parts();
  parts.emplace_back("other", other);
  CHECK_ERROR(io::load_checkpoint(scratch.file, parts), "other: missing");
  parts[0] = {"model", other};
  CHECK_ERROR(io::load_checkpoint(scratch.file, parts), "other: missing", "missing: 1.bias", "unexpected: 2.weight",
              "0.weight is f16[3, 2]");
  CHECK(run.state() == before);

  io::save(scratch.file, run.model.state_dict());
  CHECK_ERROR(io::load_checkpoint(scratch.file, run.parts()), "no checkpoint", "io::load");
  io::save(scratch.file, {}, {{"mantissa.version", "2"}});
  CHECK_ERROR(io::load_checkpoint(scratch.file, run.parts()), "version 2");
}

TEST_CASE("checkpoint: a flipped bit anywhere is refused") {
  const Scratch scratch;
  const Tensor table = arange(3.0);
  io::save_checkpoint(scratch.file, {{"table", table}});
  const std::string whole = scratch.bytes();
  for (std::size_t i = 0; i < whole.size(); ++i) {
    std::string bytes = whole;
    bytes[i] = static_cast<char>(bytes[i] ^ 1 << i % 8);
    INFO("byte ", i);
    CHECK_ERROR(io::load_checkpoint(scratch.with(bytes), {{"table", table}}), "io::load_checkpoint");
  }
}

TEST_CASE("checkpoint: a kill during saving never leaves a bad one") {
  const Scratch scratch;
  const Threads serial(1);  // a forked child has none of OpenMP's threads
  const Tensor table = zeros({20'000});
  io::save_checkpoint(scratch.file, {{"table", table}, {"step", 0}});
  for (int kills = 0; kills < 200; ++kills) {
    const pid_t child = fork();
    for (int step = 1; child == 0 && step < INT32_MAX; ++step)
      io::save_checkpoint(scratch.file, {{"table", table.fill_(step)}, {"step", step}});
    REQUIRE_GT(child, 0);
    std::this_thread::sleep_for(std::chrono::microseconds(25 * kills));
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    int step = -1;
    io::load_checkpoint(scratch.file, {{"table", table}, {"step", step}});
    CHECK_EQ(all(table == step).item(), 1);
  }
}

TEST_CASE("checkpoint: format version 1 still opens") {
  Run run("bf16-true", "AdamW", 1);
  io::load_checkpoint(MANTISSA_TESTS "/fixtures/checkpoint-1.safetensors", run.parts());
  Run same("bf16-true", "AdamW", 0);
  same.train_to(3);
  CHECK_EQ(run.step, 3);
  CHECK_CLOSE(values(run.model.state_dict()), values(same.model.state_dict()),
              0.01);  // instruction sets round differently
  CHECK_CLOSE(values(run.optimizer->state_dict()), values(same.optimizer->state_dict()), 0.05, 1e-4);
}
