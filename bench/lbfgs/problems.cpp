// The test problems as a shared library, so that compare.py gives all three solvers the very same functions.
#include <algorithm>

#include "../../tests/optim/mgh_problems.h"

namespace {

/// The standard problems, then those with far starts, and then those in bad units.
const mgh::Problem& problem(int index) {
  static const std::vector<mgh::Problem> all = [] {
    std::vector<mgh::Problem> list = mgh::standard_problems();
    for (const auto& each : mgh::standard_problems()) list.push_back(mgh::far_start(each));
    for (const auto& each : mgh::standard_problems()) list.push_back(mgh::badly_scaled(each));
    return list;
  }();
  return all[index];
}

}  // namespace

extern "C" {

int standard_count() { return static_cast<int>(mgh::standard_problems().size()); }
const char* problem_name(int index) { return problem(index).name.c_str(); }
int is_solved(int index, double loss) { return problem(index).is_solved(loss); }
double solve(int index, int evaluations, int history) { return mgh::solve(problem(index), evaluations, history); }

/// Writes the start, and returns its size.
int problem_start(int index, double* x) { return static_cast<int>(std::ranges::copy(problem(index).start, x).out - x); }

double evaluate(int index, const double* values, double* gradient) {
  using namespace mantissa;
  const Tensor x = parameter(tensor(std::vector(values, values + problem(index).start.size()), DType::f64));
  const Tensor loss = problem(index).loss(x);
  std::ranges::copy(grad(loss, {x})[0].to_vector<double>(), gradient);
  return loss.item();
}
}
