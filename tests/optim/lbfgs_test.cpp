#include "mgh_problems.h"
#include "support/testing.h"

using optim::StopReason;

namespace {
Tensor rosenbrock(const Tensor& x) { return 100 * square(x[1] - square(x[0])) + square(1 - x[0]); }
}  // namespace

TEST_CASE("LBFGS: x - ln x from 10, whose trials leave the domain") {
  for (const DType dtype : {DType::f64, DType::f32}) {
    const Tensor x = parameter(full({1}, 10, dtype));
    optim::LBFGS lbfgs({x});
    CHECK_CLOSE(values(lbfgs.step([&] { return x - log(x); })), {10 - std::log(10)}, 1e-6);
    CHECK_CLOSE(values(x), {1}, 1e-6);
    CHECK_EQ(lbfgs.result().reason, StopReason::converged);
  }
}

TEST_CASE("LBFGS: Rosenbrock, at any scale") {
  for (const double scale : {1.0, 1e-12, 1e12}) {
    INFO(scale);
    const Tensor x = parameter(tensor({-1.2, 1}, DType::f64));
    optim::LBFGS lbfgs({x}, {.max_iter = 100, .tolerance_grad = 0, .tolerance_change = 0});
    amp::Precision("fp64").step(lbfgs, [&] { return scale * rosenbrock(x); });
    CHECK_CLOSE(values(x), {1, 1}, 1e-10);
    CHECK_LT(lbfgs.result().evaluations, 125);
  }
}

TEST_CASE("LBFGS: the problems of Moré, Garbow and Hillstrom") {
  for (const mgh::Problem& problem : mgh::standard_problems()) {
    INFO(problem.name);
    CHECK(problem.is_solved(mgh::solve(problem, 400, 10)));
  }
}

TEST_CASE("LBFGS: parameters that differ by six orders of magnitude, and trials that overflow") {
  const mgh::Problem scaled = mgh::badly_scaled(mgh::standard_problems()[0]);
  CHECK(scaled.is_solved(mgh::solve(scaled, 400, 10)));
  const Tensor x = parameter(full({1}, -1e-3, DType::f32));
  optim::LBFGS lbfgs({x});
  lbfgs.step([&] { return exp(1e4 * x) - 2e4 * x; });  // the first trial is e^10000
  CHECK_CLOSE(values(x), {1e-4 * std::log(2)}, 1e-5);
}

TEST_CASE("LBFGS: short steps, and a saved state, continue as one long step") {
  auto run = [](int steps, int64_t iterations) {
    const Tensor x = parameter(tensor({-1.2, 1}, DType::f64));
    StateDict state;
    for (int i = 0; i < steps; ++i) {
      optim::LBFGS lbfgs({x}, {.max_iter = iterations, .max_eval = 1000, .history_size = 5});
      if (i > 0) lbfgs.load_state_dict(state);
      lbfgs.step([&] {
        Tensor loss = rosenbrock(x);
        loss.backward();
        return loss;
      });
      CHECK_EQ(lbfgs.result().reason, StopReason::budget_spent);
      state = lbfgs.state_dict();
    }
    return values(x);
  };
  CHECK_EQ(run(4, 3), run(1, 12));
}

TEST_CASE("LBFGS: a wrong gradient fails the line search, and leaves the best point") {
  const Tensor x = parameter(tensor({0.3, 2}, DType::f64));
  optim::LBFGS lbfgs({x});
  lbfgs.step([&] { return sum(2 * square(x.detach()) - square(x)); });
  CHECK_EQ(lbfgs.result().reason, StopReason::line_search_failed);
  CHECK_EQ(values({x, x.grad()}), Values{0.3, 2, -0.6, -4});
}

TEST_CASE("LBFGS: stops at the floor of its precision, and a higher one goes on") {
  manual_seed(0);
  const Tensor a = randn({30, 8});
  const Tensor b = randn({30});
  const Tensor x = parameter(zeros({8}));
  optim::LBFGS lbfgs({x}, {.max_iter = 500, .tolerance_grad = 1e-13, .tolerance_change = 0});
  for (const char* mode : {"bf16-mixed", "fp32", "fp64"}) {
    INFO(std::string(mode));
    amp::Precision precision(mode);
    precision.setup({x});
    precision.step(lbfgs, [&] { return mse_loss(matmul(a, x), b); });
    CHECK_EQ(lbfgs.result().reason, precision.name() == "fp64" ? StopReason::converged : StopReason::precision_floor);
  }
  CHECK_LT(norm(matmul(matmul(a, x) - b, a)).item(), 1e-10);
}

TEST_CASE("LBFGS: without a line search") {
  const Tensor x = parameter(tensor({3, -2}, DType::f64));
  optim::LBFGS lbfgs({x}, {.max_iter = 50, .line_search = optim::LineSearch::none});
  lbfgs.step([&] { return sum(tensor({1, 10}) * square(x - 1)); });
  CHECK_CLOSE(values(x), {1, 1}, 1e-6);
}

TEST_CASE("LBFGS: an exception or a bad start changes nothing") {
  const Tensor x = parameter(tensor({-1.2, 1}, DType::f64));
  optim::LBFGS lbfgs({x}, {.max_iter = 3});
  lbfgs.step([&] { return rosenbrock(x); });
  const Values before = values({x, tensor(values(lbfgs.state_dict()), DType::f64)});
  int calls = 0;
  CHECK_THROWS_AS(lbfgs.step([&] { return ++calls < 3 ? rosenbrock(x) : throw std::logic_error("no"); }),
                  std::logic_error);
  lbfgs.step([&] { return rosenbrock(x) * NAN; });
  CHECK_EQ(values({x, tensor(values(lbfgs.state_dict()), DType::f64)}), before);

  CHECK_EQ(lbfgs.result().reason, StopReason::not_run);
  CHECK_ERROR(lbfgs.step(), "LBFGS", "closure");
  CHECK_ERROR(lbfgs.add_group({parameter(x)}), "one group");
  CHECK_ERROR(optim::LBFGS({x}, {.history_size = 0}), "history_size");
  CHECK_ERROR(optim::LBFGS({parameter(ones({3}))}).load_state_dict(lbfgs.state_dict()), "old_dirs");
}
