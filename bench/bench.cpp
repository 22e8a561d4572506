// Times one workload, and prints a line of JSON. With `--seconds -`, each line of the input asks for one round of so
// many seconds, which is how bench/run.py takes turns with the peers.
//
//     bench mlp bf16 --size batch=200 --size width=768
#include <mantissa.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <iostream>
#include <map>

#include "gpu/workloads.h"
#include "growth.h"
#include "peak.h"
#include "research.h"

using namespace mantissa;

namespace {

using Sizes = std::map<std::string, std::int64_t>;
using Step = std::function<void()>;

struct Setting {
  std::string mode;
  Sizes sizes;
  Device device;
  bool compiled = false;
  std::optional<amp::Watch>* watch = nullptr;
  std::int64_t watch_every = 0;
};

/// The memory that this process has resident, where the system says: "VmRSS:" now, and "VmHWM:" at most.
double megabytes(const std::string& key) {
  std::ifstream status("/proc/self/status");
  double kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == key) status >> kibibytes;
  }
  return kibibytes * 1024 / 1e6;
}

/// A GPU is waited for after each step, here and in the peers.
double median_ms(const Step& step, Device device, double seconds) {
  using Clock = std::chrono::steady_clock;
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

Step gemm(const Setting& setting) {
  const std::map<std::string, DType> dtypes = {
      {"fp64", DType::f64}, {"fp32", DType::f32}, {"bf16", DType::bf16}, {"fp16", DType::f16}};
  const std::int64_t n = setting.sizes.at("n");
  const Tensor a = randn({n, n}, dtypes.at(setting.mode), setting.device);
  const Tensor b = randn({n, n}, dtypes.at(setting.mode), setting.device);
  return [a, b] { matmul(a, b); };
}

Step training(nn::Sequential model, const Tensor& inputs, std::int64_t labels, const Setting& setting) {
  const auto& [mode, sizes, device, compiled, watch, watch_every] = setting;
  model.to(device);
  amp::Precision precision(mode);
  precision.setup(model);
  const auto adam = std::make_shared<optim::AdamW>(model.parameters(), optim::AdamWOptions{.lr = 1e-4});
  const Tensor x = inputs.to(device);
  const Tensor y = randint(0, sizes.at("classes"), {labels}, DType::i64, device);
  if (watch_every > 0) watch->emplace(model, amp::WatchOptions{watch_every});
  if (compiled) {
    auto loss = [model](const Tensor& in, const Tensor& target) { return cross_entropy(model(in), target); };
    return [adam, x, y, step = precision.compile(*adam, loss)] { step(x, y); };
  }
  return [=]() mutable { precision.step(*adam, [&] { return cross_entropy(model(x), y); }); };
}

template <class Activation>
Step perceptron(const Setting& setting) {
  const Sizes& sizes = setting.sizes;
  const std::int64_t width = sizes.at("width");
  const nn::Sequential model(nn::Linear(sizes.at("inputs"), width), Activation(), nn::Linear(width, width),
                             Activation(), nn::Linear(width, sizes.at("classes")));
  return training(model, randn({sizes.at("batch"), sizes.at("inputs")}), sizes.at("batch"), setting);
}

Step cnn(const Setting& setting) {
  const Sizes& sizes = setting.sizes;
  const std::int64_t c = sizes.at("channels");
  const std::int64_t side = sizes.at("side");
  const nn::Sequential model(nn::Conv2d(1, c, 3, {.padding = 1}), nn::ReLU(), nn::MaxPool2d(2),
                             nn::Conv2d(c, 2 * c, 3, {.padding = 1}), nn::ReLU(), nn::MaxPool2d(2), nn::Flatten(),
                             nn::Linear(2 * c * (side / 4) * (side / 4), sizes.at("width")), nn::ReLU(),
                             nn::Linear(sizes.at("width"), sizes.at("classes")));
  return training(model, randn({sizes.at("batch"), 1, side, side}), sizes.at("batch"), setting);
}

struct Block : nn::Module {
  explicit Block(const Sizes& sizes) : width(sizes.at("width")), heads(sizes.at("heads")) {}
  std::int64_t width, heads;
  nn::LayerNorm norm1 = register_module("norm1", nn::LayerNorm(width));
  nn::LayerNorm norm2 = register_module("norm2", nn::LayerNorm(width));
  nn::Linear qkv = register_module("qkv", nn::Linear(width, 3 * width));
  nn::Linear out = register_module("out", nn::Linear(width, width));
  nn::Linear up = register_module("up", nn::Linear(width, 4 * width));
  nn::Linear down = register_module("down", nn::Linear(4 * width, width));

  Tensor forward(const Tensor& x) override {
    const Tensor h = permute(reshape(qkv(norm1(x)), {x.size(0), x.size(1), 3, heads, -1}), {2, 0, 3, 1, 4});
    const Tensor y = x + out(reshape(transpose(attention(h[0], h[1], h[2], {.causal = true}), 1, 2), x.shape()));
    return y + down(gelu_tanh(up(norm2(y))));
  }
};

struct Embed : nn::Module {
  explicit Embed(const Sizes& s)
      : tokens(register_module("tokens", nn::Embedding(s.at("classes"), s.at("width")))),
        positions(register_parameter("positions", randn({s.at("context"), s.at("width")}))) {}
  nn::Embedding tokens;
  Tensor positions;

  Tensor forward(const Tensor& x) override { return tokens(x) + positions; }
};

Tensor merge_batch(const Tensor& x) { return flatten(x, 0, 1); }

Step gpt(const Setting& setting) {
  const Sizes& sizes = setting.sizes;
  nn::Sequential model{Embed(sizes)};
  for (std::int64_t i = 0; i < sizes.at("layers"); ++i) model.push_back(Block(sizes));
  model.push_back(nn::Sequential(nn::LayerNorm(sizes.at("width")), nn::Linear(sizes.at("width"), sizes.at("classes")),
                                 nn::Activation<merge_batch>()));
  const Tensor tokens = randint(0, sizes.at("classes"), {sizes.at("batch"), sizes.at("context")});
  return training(model, tokens, tokens.numel(), setting);
}

/// The tiny step, on batches of every size from 1 to 100 in no order.
Step churn(const Setting& setting) {
  const nn::Sequential model(nn::Linear(2, 16), nn::Tanh(), nn::Linear(16, 16), nn::Tanh(), nn::Linear(16, 2));
  const auto adam = std::make_shared<optim::AdamW>(model.parameters());
  amp::Precision precision(setting.mode);
  auto loss = [model](const Tensor& x, const Tensor& y) { return cross_entropy(model(x), y); };
  return [=, compiled = precision.compile(*adam, loss)]() mutable {
    for (std::int64_t i = 0; i < setting.sizes.at("steps"); ++i) {
      const auto batch = static_cast<std::int64_t>(randint(1, 101, {}).item());
      const Tensor x = randn({batch, 2});
      const Tensor y = randint(0, 2, {batch});
      setting.compiled ? compiled(x, y) : precision.step(*adam, [&] { return loss(x, y); });
    }
  };
}

/// A chain of ops on one number, forward and backward.
Step scalar(const Setting& setting) {
  const Tensor x = parameter(full({}, 0.5, {}, setting.device));
  return [x, length = setting.sizes.at("length")] {
    Tensor y = x;
    for (std::int64_t i = 0; i < length; ++i) y = y * 1.0001;
    x.zero_grad();
    y.backward();
  };
}

/// A product and six elementwise ops, which a compiled function fuses. With a depth of 0 there is no product.
Step fusion(const Setting& setting) {
  const std::int64_t n = setting.sizes.at("n");
  const std::int64_t depth = setting.sizes.at("depth");
  const Tensor w = randn({depth, n}, {}, setting.device);
  auto chain = [w, depth, precision = amp::Precision(setting.mode)](const Tensor& x) {
    const auto context = precision.forward_context();
    const Tensor y = depth > 0 ? matmul(x, w) : x;
    return y * sigmoid(1.7 * y) + relu(y - 1);
  };
  return [chain, fused = compile(chain), x = randn({n, depth > 0 ? depth : n}, {}, setting.device),
          compiled = setting.compiled] { compiled ? fused(x) : chain(x); };
}

/// One of the real-size models.
auto real_model(const std::string& name) {
  return [name](const Setting& setting) -> Step {
    bench::Job job(name + ":" + setting.mode + (setting.compiled ? ":compiled" : ":eager"));
    job.sizes = setting.sizes;
    return bench::training_step(job, setting.device);
  };
}

auto from_research(Step (*make)(const research::Setting&)) {
  return [make](const Setting& s) { return make({s.mode, s.sizes, s.device, s.compiled}); };
}

struct Workload {
  std::function<Step(const Setting&)> make;
  Sizes sizes;
};

int run(const std::vector<std::string>& args) {
  std::map<std::string, Workload> workloads = {
      {"gpt2", {real_model("gpt2"), {{"batch", 2}, {"context", 256}, {"layers", 4}}}},
      {"resnet18", {real_model("resnet18"), {{"batch", 8}}}},
      {"pinn", {real_model("pinn"), {{"batch", 2048}}}},
      {"decode", {from_research(research::decode), {{"context", 64}, {"layers", 30}}}},
      {"gp", {from_research(research::gaussian_process), {{"n", 512}}}},
      {"upconv", {from_research(research::transposed_convolution), {{"batch", 16}, {"channels", 64}, {"side", 16}}}},
      {"gemm", {gemm, {{"n", 1024}}}},
      {"scalar", {scalar, {{"length", 1000}}}},
      {"fusion", {fusion, {{"n", 1024}, {"depth", 256}}}},
      {"churn", {churn, {{"steps", 3334}}}},
      {"tiny", {perceptron<nn::Tanh>, {{"batch", 32}, {"inputs", 2}, {"width", 16}, {"classes", 2}}}},
      {"mlp", {perceptron<nn::ReLU>, {{"batch", 256}, {"inputs", 784}, {"width", 1024}, {"classes", 10}}}},
      {"cnn", {cnn, {{"batch", 64}, {"side", 28}, {"channels", 32}, {"width", 128}, {"classes", 10}}}},
      {"gpt", {gpt, {{"batch", 8}, {"context", 128}, {"width", 256}, {"heads", 4}, {"layers", 4}, {"classes", 256}}}},
  };
  for (const auto& each : repetitions()) {
    auto make = [repeat = each.second](const Setting& s) { return [repeat, n = s.sizes.at("n")] { repeat(n); }; };
    workloads[each.first] = {make, {{"n", 1000}}};
  }
  const std::string& name = args.at(0);
  std::optional<amp::Watch> watch;
  Setting setting{args.at(1), name == "peak" ? Sizes() : workloads.at(name).sizes, {}, false, &watch};
  std::string seconds = "1.5";
  int profiled_steps = 0;
  for (std::size_t i = 2; i < args.size(); i += 2) {
    const std::string& value = args.at(i + 1);
    if (args[i] == "--threads") {
      set_num_threads(std::stoi(value));
    } else if (args[i] == "--device") {
      setting.device = Device::parse(value);
    } else if (args[i] == "--step" && (value == "eager" || value == "compiled")) {
      setting.compiled = value == "compiled";
    } else if (args[i] == "--profile") {
      profiled_steps = std::stoi(value);
    } else if (args[i] == "--watch") {
      setting.watch_every = std::stoll(value);
    } else if (args[i] == "--seconds") {
      seconds = value;
    } else if (args[i] == "--size") {
      const std::size_t equals = value.find('=');
      setting.sizes.at(value.substr(0, equals)) = std::stoll(value.substr(equals + 1));
    } else {
      throw std::invalid_argument(args[i]);
    }
  }
  if (name == "peak") {
    return std::printf("{\"isa\": \"%s\", \"gflops\": %.1f}\n", cpu_isa().c_str(), peak_gflops(setting.mode)) < 0 ? 1
                                                                                                                  : 0;
  }

  const double idle = megabytes("VmRSS:");
  const Step step = workloads.at(name).make(setting);
  for (int i = 0; i < 3; ++i) step();
  if (profiled_steps > 0) {
    const Profile profile;
    for (int i = 0; i < profiled_steps; ++i) step();
    std::cout << profile;
    return 0;
  }
  auto round = [&](const std::string& length) {
    const double ms = median_ms(step, setting.device, std::stod(length));
    std::int64_t saved = 0;
    for (const amp::Usage& op : watch ? watch->report().ops : std::vector<amp::Usage>()) saved += op.saved_bytes;
    std::cout << "{\"ms\": " << ms << ", \"megabytes\": " << megabytes("VmHWM:") - idle
              << ", \"saved_bytes\": " << saved << "}" << std::endl;
  };
  if (seconds != "-") round(seconds);
  for (std::string line; seconds == "-" && std::getline(std::cin, line);) round(line);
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
        "usage: bench peak|gemm|scalar|fusion|churn|tiny|mlp|cnn|gpt|gpt2|resnet18|pinn|decode|gp|upconv MODE [--step "
        "eager|compiled] "
        "[--size NAME=N]... "
        "[--device D] "
        "[--threads N] [--seconds S] [--profile STEPS] [--watch EVERY]\nor in place of the first word:",
        stderr);
    for (const auto& each : repetitions()) std::fprintf(stderr, " %s", each.first.c_str());
    std::fputs("\n", stderr);
  }
  return 2;
}
