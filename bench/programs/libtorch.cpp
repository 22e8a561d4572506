// The tiny and scalar workloads in PyTorch's C++ library. Each line of the input asks for a round of so many seconds.
// Usage: libtorch tiny|scalar THREADS [NAME=N]...
#include <torch/torch.h>

#include <chrono>
#include <iostream>
#include <map>

int main(int argc, char** argv) {
  const std::string workload = argv[1];
  std::map<std::string, std::int64_t> s{{"batch", 32}, {"inputs", 2}, {"width", 16}, {"classes", 2}, {"length", 1000}};
  for (const std::string& size : std::vector<std::string>(argv + 3, argv + argc)) {
    s.at(size.substr(0, size.find('='))) = std::stoll(size.substr(size.find('=') + 1));
  }
  torch::set_num_threads(std::stoi(argv[2]));
  namespace nn = torch::nn;
  nn::Sequential model(nn::Linear(s["inputs"], s["width"]), nn::Tanh(), nn::Linear(s["width"], s["width"]), nn::Tanh(),
                       nn::Linear(s["width"], s["classes"]));
  torch::optim::AdamW adam(model->parameters(), 1e-4);
  const torch::Tensor x = torch::randn({s["batch"], s["inputs"]});
  const torch::Tensor y = torch::randint(s["classes"], {s["batch"]});
  torch::Tensor one = torch::full({}, 0.5, torch::requires_grad());
  auto step = [&, is_scalar = workload == "scalar", length = s["length"]] {
    if (is_scalar) {
      torch::Tensor chain = one;
      for (std::int64_t i = 0; i < length; ++i) chain = chain * 1.0001;
      one.mutable_grad().reset();
      return chain.backward();
    }
    adam.zero_grad();
    nn::functional::cross_entropy(model->forward(x), y).backward();
    adam.step();
  };

  step();
  using Clock = std::chrono::steady_clock;
  for (double seconds = 0; std::cin >> seconds;) {
    std::vector<double> times;
    for (const auto end = Clock::now() + std::chrono::duration<double>(seconds);
         Clock::now() < end || times.size() < 3;) {
      const auto start = Clock::now();
      step();
      times.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
    }
    std::sort(times.begin(), times.end());
    std::cout << "{\"ms\": " << times[times.size() / 2] << "}" << std::endl;
  }
}
