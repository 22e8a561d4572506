// A part of a host program, with Eigen code and headers of its own.
#include <mantissa_eigen.h>

#ifdef HAS_OWN_HEADERS
#include <io/files.h>
#include <tensor/shape.h>
static_assert(own_files && own_shape);
#endif

using namespace mantissa;

double train() {
  Eigen::MatrixXf x = Eigen::MatrixXf::Random(64, 3);
  const Eigen::MatrixXf truth = Eigen::Vector2f(3, -1);
  const Tensor y = from_eigen(x.leftCols(2) * truth);
  nn::Linear line(2, 1);
  optim::Adam adam(line.parameters(), {.lr = 0.1});
  amp::Precision precision("fp16-mixed");
  for (int i = 0; i < 200; ++i) precision.step(adam, [&] { return mse_loss(line(wrap_eigen(x.leftCols(2))), y); });
  return as_eigen<float>(transpose(line.weight(), 0, 1))(0, 0);
}
