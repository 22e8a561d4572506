// A linear layer's three products under a recipe, for recipes.py. Usage: layer FOLDER RECIPE MODE nearest|stochastic
// It reads x, w and g from npy files in the folder, and writes y, dx and dw there, each for one or for 400 runs.
#include <mantissa.h>

using namespace mantissa;

int main(int argc, char** argv) {
  if (argc != 5) return 2;
  const std::string folder = argv[1];
  const bool is_nearest = std::string(argv[4]) == "nearest";
  amp::Recipe recipe = amp::Recipe::named(argv[2]);
  if (is_nearest)
    recipe.input_gradient.gradient.rounding = recipe.weight_gradient.gradient.rounding = Rounding::nearest;
  const auto context = amp::Precision(argv[3], {.recipe = recipe}).forward_context();

  const Tensor x = parameter(io::load_npy(folder + "/x.npy")), w = parameter(io::load_npy(folder + "/w.npy"));
  const Tensor g = io::load_npy(folder + "/g.npy");
  std::map<std::string, std::vector<Tensor>> runs;
  for (int run = 0; run < (is_nearest ? 1 : 400); ++run) {
    const Tensor y = linear(x, w);
    const std::vector<Tensor> gradients = grad(y, {x, w}, {.seed = g.to(y.dtype())});
    runs["/y.npy"].push_back(y.detach());
    runs["/dx.npy"].push_back(gradients[0]);
    runs["/dw.npy"].push_back(gradients[1]);
  }
  for (const auto& [name, results] : runs) io::save_npy(folder + name, stack(results).to(DType::f32));
}
