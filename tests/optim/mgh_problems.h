// Least-squares problems from Moré, Garbow and Hillstrom, "Testing unconstrained optimization software" (1981), with
// their standard starts and their known minima. The tests solve them, and bench/lbfgs gives them to SciPy and PyTorch
// too.
#pragma once

#include <mantissa.h>

#include <cmath>
#include <numbers>

namespace mgh {

using namespace mantissa;  // NOLINT(google-build-using-namespace)

struct Problem {
  std::string name;
  std::vector<double> start;
  std::vector<double> minima;  ///< the global one, and any local one that the paper gives
  std::function<Tensor(const Tensor&)> residuals;

  Tensor loss(const Tensor& x) const { return sum(square(residuals(x))); }
  bool is_solved(double value) const {
    for (const double minimum : minima) {
      if (std::abs(value - minimum) <= 1e-5 * minimum + 1e-12) return true;  // the minima are given to six digits
    }
    return false;
  }
};

/// 1, 2, ... n.
inline Tensor count(int n) { return arange(1, n + 1, DType::f64); }

inline std::vector<Problem> standard_problems() {
  using T = const Tensor&;
  auto before = [](T x) { return pad(slice(x, 0, 0, -1), {1, 0}); };
  auto after = [](T x) { return pad(slice(x, 0, 1), {0, 1}); };
  auto list = [](T x) { return x.to_vector<double>(); };
  return {
      {"Rosenbrock",
       {-1.2, 1},
       {0},
       [](T x) {
         return stack({10 * (x[1] - square(x[0])), 1 - x[0]});
       }},
      {"Freudenstein and Roth",
       {0.5, -2},
       {0, 48.9842},
       [](T x) {
         return stack({x[0] - 13 + ((5 - x[1]) * x[1] - 2) * x[1], x[0] - 29 + ((x[1] + 1) * x[1] - 14) * x[1]});
       }},
      {"Powell badly scaled",
       {0, 1},
       {0},
       [](T x) {
         return stack({1e4 * x[0] * x[1] - 1, sum(exp(-x)) - 1.0001});
       }},
      {"Brown badly scaled",
       {1, 1},
       {0},
       [](T x) {
         return stack({x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2});
       }},
      {"Beale",
       {1, 1},
       {0},
       [](T x) {
         return tensor({1.5, 2.25, 2.625}, DType::f64) - x[0] * (1 - pow(x[1], count(3)));
       }},
      {"Jennrich and Sampson",
       {0.3, 0.4},
       {124.362},
       [](T x) { return 2 + 2 * count(10) - exp(count(10) * x[0]) - exp(count(10) * x[1]); }},
      {"helical valley",
       {-1, 0, 0},
       {0},
       [](T x) {
         const Tensor turn = atan(x[1] / x[0]) / (2 * std::numbers::pi) + where(x[0] < 0, 0.5, zeros_like(x[0]));
         return stack({10 * (x[2] - 10 * turn), 10 * (norm(slice(x, 0, 0, 2)) - 1), x[2]});
       }},
      {"Gulf",
       {5, 2.5, 0.15},
       {0},
       [](T x) {
         const Tensor t = count(99) / 100;
         return exp(-pow(abs(25 + pow(-50 * log(t), 2.0 / 3) - x[1]), x[2]) / x[0]) - t;
       }},
      {"Box three-dimensional",
       {0, 10, 20},
       {0},
       [](T x) {
         const Tensor t = count(10) / 10;
         return exp(-t * x[0]) - exp(-t * x[1]) - x[2] * (exp(-t) - exp(-10 * t));
       }},
      {"Powell singular",
       {3, -1, 0, 1},
       {0},
       [](T x) {
         return stack({x[0] + 10 * x[1], std::sqrt(5) * (x[2] - x[3]), square(x[1] - 2 * x[2]),
                       std::sqrt(10) * square(x[0] - x[3])});
       }},
      {"Wood",
       {-3, -1, -3, -1},
       {0},
       [](T x) {
         return stack({10 * (x[1] - square(x[0])), 1 - x[0], std::sqrt(90) * (x[3] - square(x[2])), 1 - x[2],
                       std::sqrt(10) * (x[1] + x[3] - 2), (x[1] - x[3]) / std::sqrt(10)});
       }},
      {"Brown and Dennis",
       {25, 5, -5, -1},
       {85822.2},
       [](T x) {
         const Tensor t = count(20) / 5;
         return square(x[0] + t * x[1] - exp(t)) + square(x[2] + x[3] * sin(t) - cos(t));
       }},
      {"Biggs EXP6",
       {1, 2, 1, 1, 1, 1},
       {0, 5.65565e-3},
       [](T x) {
         const Tensor t = count(13) / 10;
         return x[2] * exp(-t * x[0]) - x[3] * exp(-t * x[1]) + x[5] * exp(-t * x[4]) -
                (exp(-t) - 5 * exp(-10 * t) + 3 * exp(-4 * t));
       }},
      {"Watson",
       std::vector<double>(6),
       {2.28767e-3},
       [](T x) {
         const Tensor t = unsqueeze(count(29) / 29, 1);
         const Tensor j = count(6) - 1;
         return concat(
             {matmul(j * pow(t, j - 1), x) - square(matmul(pow(t, j), x)) - 1, stack({x[0], x[1] - square(x[0]) - 1})});
       }},
      {"penalty I",
       list(count(10)),
       {7.08765e-5},
       [](T x) {
         return concat({std::sqrt(1e-5) * (x - 1), sum(square(x), 0, true) - 0.25});
       }},
      {"variably dimensioned",
       list(1 - count(10) / 10),
       {0},
       [](T x) {
         const Tensor s = sum(count(10) * (x - 1), 0, true);
         return concat({x - 1, s, square(s)});
       }},
      {"trigonometric",
       std::vector(10, 0.1),
       {0, 2.79506e-5},
       [](T x) { return 10 - sum(cos(x)) + count(10) * (1 - cos(x)) - sin(x); }},
      {"discrete boundary value",
       list(count(10) / 11 * (count(10) / 11 - 1)),
       {0},
       [=](T x) { return 2 * x - before(x) - after(x) + pow(x + count(10) / 11 + 1, 3.0) / 242; }},
      {"Broyden tridiagonal",
       std::vector(10, -1.0),
       {0},
       [=](T x) { return (3 - 2 * x) * x - before(x) - 2 * after(x) + 1; }},
  };
}

/// The problem from ten times as far away, which makes more trials overflow.
inline Problem far_start(Problem problem) {
  for (double& value : problem.start) value *= 10;
  return problem;
}

/// The problem in other units, such that its parameters differ by six more orders of magnitude.
inline Problem badly_scaled(const Problem& problem) {
  const Tensor units = pow(10.0, linspace(-3, 3, std::ssize(problem.start), DType::f64));
  return {problem.name, (tensor(problem.start, DType::f64) / units).to_vector<double>(), problem.minima,
          [units, residuals = problem.residuals](const Tensor& x) { return residuals(x * units); }};
}

/// The loss that one step of LBFGS reaches.
inline double solve(const Problem& problem, std::int64_t evaluations, std::int64_t history) {
  const Tensor x = parameter(tensor(problem.start, DType::f64));
  optim::LBFGS lbfgs({x}, {.max_iter = evaluations,
                           .max_eval = evaluations,
                           .tolerance_grad = 0,
                           .tolerance_change = 0,
                           .history_size = history});
  lbfgs.step([&] { return problem.loss(x); });
  return problem.loss(x).item();
}

}  // namespace mgh
