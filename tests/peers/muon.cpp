// Muon's weights after each step on a least-squares problem, for muon.py. Usage: muon FOLDER original|match_rms_adamw
#include <mantissa.h>

using namespace mantissa;

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const std::string folder = argv[1];
  const Tensor w = parameter(io::load_npy(folder + "/w.npy"));
  const Tensor x = io::load_npy(folder + "/x.npy"), y = io::load_npy(folder + "/y.npy");
  const optim::MuonOptions others{
      .lr = 0.01, .momentum = 0.8, .nesterov = false, .adjust_lr = optim::MuonScaling::match_rms_adamw};
  optim::Muon muon({w}, std::string(argv[2]) == "original" ? optim::MuonOptions() : others);
  std::vector<Tensor> trajectory;
  for (std::int64_t step = 0; step < x.size(0); ++step) {
    muon.step([&] { return mse_loss(linear(x[step], w), y[step]); });
    trajectory.push_back(clone(w.detach()));
  }
  io::save_npy(folder + "/trajectory.npy", stack(trajectory));
}
