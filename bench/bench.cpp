// Times one workload, and prints a line of JSON. bench/run.py calls it in turn with the peers.
//
//     bench mlp bf16 --size batch=200 --size width=768
#include <mantissa.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <map>

#include "peak.h"

using namespace mantissa;

namespace {

using Sizes = std::map<std::string, std::int64_t>;
using Step = std::function<void()>;

/// A GPU is waited for after each step, here and in the peers.
double median_ms(const Step& step, Device device, double seconds) {
  using Clock = std::chrono::steady_clock;
  for (int i = 0; i < 3; ++i) step();
  synchronize(device);
  std::vector<double> times;
  const auto end = Clock::now() + std::chrono::duration<double>(seconds);
  while (Clock::now() < end || times.size() < 3) {
    const auto start = Clock::now();
    step();
    synchronize(device);
    times.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

Step gemm(const std::string& precision, const Sizes& sizes, Device device) {
  const std::map<std::string, DType> dtypes = {
      {"fp64", DType::f64}, {"fp32", DType::f32}, {"bf16", DType::bf16}, {"fp16", DType::f16}};
  const std::int64_t n = sizes.at("n");
  return [a = randn({n, n}, dtypes.at(precision), device), b = randn({n, n}, dtypes.at(precision), device)] {
    matmul(a, b);
  };
}

template <class Activation>
Step perceptron(const std::string& mode, const Sizes& sizes, Device device) {
  const std::int64_t width = sizes.at("width");
  nn::Sequential model(nn::Linear(sizes.at("inputs"), width), Activation(), nn::Linear(width, width), Activation(),
                       nn::Linear(width, sizes.at("classes")));
  model.to(device);
  amp::Precision precision(mode);
  precision.setup(model);
  const auto adam = std::make_shared<optim::AdamW>(model.parameters(), optim::AdamWOptions{.lr = 1e-4});
  const Tensor x = randn({sizes.at("batch"), sizes.at("inputs")}, {}, device);
  const Tensor y = randint(0, sizes.at("classes"), {sizes.at("batch")}, DType::i64, device);
  return [=]() mutable { precision.step(*adam, [&] { return cross_entropy(model(x), y); }); };
}

struct Workload {
  Step (*make)(const std::string& precision, const Sizes& sizes, Device device);
  Sizes sizes;
};

int run(const std::vector<std::string>& args) {
  std::map<std::string, Workload> workloads = {
      {"gemm", {gemm, {{"n", 1024}}}},
      {"tiny", {perceptron<nn::Tanh>, {{"batch", 32}, {"inputs", 2}, {"width", 16}, {"classes", 2}}}},
      {"mlp", {perceptron<nn::ReLU>, {{"batch", 256}, {"inputs", 784}, {"width", 1024}, {"classes", 10}}}},
  };
  const std::string& name = args.at(0);
  const std::string& precision = args.at(1);
  double seconds = 1.5;
  Device device;
  for (std::size_t i = 2; i < args.size(); i += 2) {
    const std::string& value = args.at(i + 1);
    if (args[i] == "--threads") {
      set_num_threads(std::stoi(value));
    } else if (args[i] == "--device") {
      device = Device::parse(value);
    } else if (args[i] == "--seconds") {
      seconds = std::stod(value);
    } else if (args[i] == "--size") {
      const std::size_t equals = value.find('=');
      workloads.at(name).sizes.at(value.substr(0, equals)) = std::stoll(value.substr(equals + 1));
    } else {
      throw std::invalid_argument(args[i]);
    }
  }

  std::printf(R"({"isa": "%s", "threads": %d, )", cpu_isa().c_str(), get_num_threads());
  if (name == "peak") {
    std::printf("\"gflops\": %.1f}\n", peak_gflops(precision));
  } else {
    const Workload& workload = workloads.at(name);
    std::printf("\"ms\": %.5f}\n", median_ms(workload.make(precision, workload.sizes, device), device, seconds));
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run({argv + 1, argv + argc});
  } catch (const Error& error) {
    std::fprintf(stderr, "bench: %s\n", error.what());
  } catch (const std::exception&) {
    std::fputs(
        "usage: bench peak|gemm|tiny|mlp PRECISION [--size NAME=N]... [--device D] [--threads N] [--seconds S]\n",
        stderr);
  }
  return 2;
}
