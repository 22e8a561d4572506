// A small training program, whose compilation and start are timed beside those of libtorch.cpp.
#include <mantissa.h>

using namespace mantissa;

int main() {
  nn::Sequential model(nn::Linear(2, 16), nn::Tanh(), nn::Linear(16, 16), nn::Tanh(), nn::Linear(16, 2));
  optim::AdamW adam(model.parameters(), {.lr = 1e-4});
  const Tensor x = randn({32, 2});
  const Tensor y = randint(0, 2, {32});
  amp::Precision("fp32").step(adam, [&] { return cross_entropy(model(x), y); });
}
