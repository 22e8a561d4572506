// Classifies pictures of clothes. --precision is all that changes between fp64, fp32, fp16 and bf16.
#include <mantissa.h>

#include <cstdio>

#include "support/cli.h"
#include "support/images.h"

using namespace mantissa;

static double accuracy(nn::Module& model, const amp::Precision& precision, const Tensor& x, const Tensor& labels) {
  const NoGrad no_grad;
  const auto context = precision.forward_context();
  std::vector<Tensor> guesses;
  for (const Tensor& batch : split(x, 1000)) guesses.push_back(argmax(model(batch), -1));
  return sum(concat(guesses) == labels).item() / static_cast<double>(labels.numel());
}

static void train(const support::Arguments& args) {
  amp::Precision precision(args.text("precision"));
  const Device device = args.device();
  const std::int64_t epochs = args.integer("epochs", 1);
  manual_seed(args.integer("seed"));

  const bool generated = args.is_set("generated");
  const support::ImageData data =
      generated ? support::generate_images() : support::load_fashion_mnist(args.text("data"));
  const Tensor centre = mean(data.train.pixels.to(device));
  const Tensor spread = sqrt(var(data.train.pixels.to(device))) + 1e-6;
  auto standardised = [&](const Tensor& pixels) { return (flatten(pixels, 1).to(device) - centre) / spread; };
  const Tensor x = standardised(data.train.pixels);
  const Tensor y = data.train.labels.to(device);
  const Tensor test_x = standardised(data.test.pixels);
  const Tensor test_y = data.test.labels.to(device);

  nn::Sequential model(nn::Linear(x.size(1), 512), nn::ReLU(), nn::Linear(512, 256), nn::ReLU(), nn::Linear(256, 10));
  model.to(device);
  precision.setup(model);

  constexpr std::int64_t batch_size = 128;
  const std::int64_t batches = (x.size(0) + batch_size - 1) / batch_size;
  optim::Adam adam(model.parameters(), {.lr = 1e-3});
  adam.set_schedule(optim::cosine(epochs * batches));

  std::printf("%s, %s, on %s\n", generated ? "GENERATED data (not Fashion-MNIST)" : "Fashion-MNIST",
              precision.name().c_str(), device.is_cuda() ? to_string(device).c_str() : ("cpu, " + cpu_isa()).c_str());
  const support::Stopwatch clock;
  double test_accuracy = 0;
  for (std::int64_t epoch = 1; epoch <= epochs; ++epoch) {
    const std::string label = "epoch " + std::to_string(epoch) + "/" + std::to_string(epochs);
    {
      support::Progress progress(label, batches);
      std::int64_t done = 0;
      for (const Tensor& batch : split(randperm(x.size(0), device), batch_size)) {
        const amp::StepReport report = precision.step(
            adam, [&] { return cross_entropy(model(index_select(x, 0, batch)), index_select(y, 0, batch)); });
        progress.show(++done, report);
      }
    }
    test_accuracy = accuracy(model, precision, test_x, test_y);
    std::printf("%s  test accuracy %.2f%%  %.1f s\n", label.c_str(), 100 * test_accuracy, clock.seconds());
  }

  if (args.is_set("json")) {
    support::print_json({{"precision", precision.name()}, {"data", generated ? "generated" : "fashion-mnist"}},
                        {{"seconds", clock.seconds()},
                         {"test_accuracy", test_accuracy},
                         {"skipped_steps", static_cast<double>(epochs * batches - adam.step_count())}});
  }
}

int main(int argc, char** argv) {
  return support::run(argc, argv, "Trains a 784-512-256-10 perceptron on Fashion-MNIST.",
                      support::training_flags("fp32", {{"epochs", "5", "passes over the training set"},
                                                       {"data", "", "the folder with the four IDX files"},
                                                       {"generated", "", "train on generated pictures instead", true}}),
                      train);
}
