// Mantissa inside a host program. The host has a simulation in its own Eigen code: a chain of masses, springs and
// dampers. Mantissa fits the springs and the damping to a recording, with LBFGS on a function whose backward is the
// host's adjoint.
#include <mantissa_eigen.h>

#include <cstdio>

#include "support/cli.h"

using Eigen::MatrixXd;
using Eigen::VectorXd;

// ---- The host, which knows nothing of Mantissa

namespace chain {

constexpr int masses = 5;
constexpr int steps = 150;
constexpr double dt = 0.02;

/// From the positions to how far each spring is stretched. The first hangs on a wall.
static MatrixXd stretching() {
  MatrixXd matrix = MatrixXd::Identity(masses, masses);
  matrix.diagonal(-1).setConstant(-1);
  return matrix;
}

/// The positions, with a column for each step. The constants are the springs' stiffnesses, and then the damping.
static MatrixXd simulate(const VectorXd& constants) {
  const MatrixXd stiffness = stretching().transpose() * constants.head(masses).asDiagonal() * stretching();
  MatrixXd x(masses, steps);
  x.col(0) = x.col(1) = VectorXd::LinSpaced(masses, 1, -1).array().cube();
  for (int t = 1; t + 1 < steps; ++t) {
    x.col(t + 1) = x.col(t) + (1 - dt * constants(masses)) * (x.col(t) - x.col(t - 1)) - dt * dt * stiffness * x.col(t);
  }
  return x;
}

/// The gradient of the constants, from that of the positions: the same loop, transposed and backwards.
static VectorXd adjoint(const VectorXd& constants, const MatrixXd& x, MatrixXd dx) {
  const MatrixXd d = stretching();
  const MatrixXd stiffness = d.transpose() * constants.head(masses).asDiagonal() * d;
  const double kept = 1 - dt * constants(masses);
  VectorXd gradient = VectorXd::Zero(masses + 1);
  for (int t = steps - 2; t >= 1; --t) {
    const VectorXd next = dx.col(t + 1);
    gradient.head(masses) -= dt * dt * (d * next).cwiseProduct(d * x.col(t));
    gradient(masses) -= dt * next.dot(x.col(t) - x.col(t - 1));
    dx.col(t) += (1 + kept) * next - dt * dt * stiffness * next;
    dx.col(t - 1) -= kept * next;
  }
  return gradient;
}

}  // namespace chain

// ---- The fit

using namespace mantissa;

static void fit(const support::Arguments& args) {
  const support::Stopwatch clock;
  amp::Precision precision(args.text("precision"));
  const Device device = args.device();
  manual_seed(args.integer("seed"));
  const VectorXd truth = (VectorXd(chain::masses + 1) << 12, 8, 15, 6, 10, 0.4).finished();
  MatrixXd recording = chain::simulate(truth);
  wrap_eigen(recording) += 1e-3 * randn({chain::masses, chain::steps}, DType::f64);  // writes into the host's matrix

  auto on_host = [](const Tensor& x) -> MatrixXd { return as_eigen<double>(x.to(Device::cpu()).to(DType::f64)); };
  const Function simulate{
      .name = "simulate",
      .forward =
          [&](FunctionContext& context, const std::vector<Tensor>& inputs) {
            Tensor positions = from_eigen(chain::simulate(on_host(inputs[0]))).to(device);
            context.save({inputs[0], positions});
            return positions;
          },
      .backward = [&](const FunctionContext& context, const Tensor& gradient) -> std::vector<Tensor> {
        return {from_eigen(chain::adjoint(on_host(context.saved(0)), on_host(context.saved(1)), on_host(gradient)))
                    .to(device)};
      }};

  // Fitting logarithms keeps the constants positive.
  const Tensor logarithms = parameter(log(tensor({10, 10, 10, 10, 10, 1}, {chain::masses + 1}, DType::f64, device)));
  const Tensor observed = wrap_eigen(recording).to(device);
  precision.setup({logarithms});
  gradcheck([&](const std::vector<Tensor>& x) { return sum(square(simulate(x))); },
            {parameter(exp(logarithms).to(DType::f64))});
  optim::LBFGS lbfgs({logarithms}, {.max_iter = 200, .tolerance_grad = 1e-10, .tolerance_change = 0});
  precision.step(lbfgs, [&] { return mse_loss(simulate({exp(logarithms)}), observed); });

  const VectorXd found = on_host(exp(logarithms));
  std::printf("%-10s %8s %8s\n", "", "true", "fitted");
  for (int i = 0; i <= chain::masses; ++i) {
    std::printf("%-10s %8.3f %8.3f\n", i < chain::masses ? ("spring " + std::to_string(i + 1)).c_str() : "damping",
                truth(i), found(i));
  }
  std::printf("%ld simulations in %s: %s\n", static_cast<long>(lbfgs.result().evaluations), precision.name().c_str(),
              to_string(lbfgs.result().reason).c_str());
  if (args.is_set("json")) {
    support::print_json({{"precision", precision.name()}},
                        {{"seconds", clock.seconds()},
                         {"val_loss", lbfgs.result().loss},
                         {"largest_relative_error", (found.array() / truth.array() - 1).abs().maxCoeff()}});
  }
}

int main(int argc, char** argv) {
  return support::run(argc, argv, "Fits the constants of a host program's simulation with LBFGS.",
                      support::training_flags("fp64", {}, {"compile", "report"}), fit);
}
