// Classifies pictures of clothes. --precision is all that changes between fp64, fp32, fp16 and bf16.
#include <mantissa.h>

#include <cstdio>

#include "support/images.h"
#include "support/training.h"

using namespace mantissa;

/// Under mpirun, each rank tests its share of the pictures.
static double accuracy(const dist::World& world, nn::Module& model, const amp::Precision& precision, const Tensor& x,
                       const Tensor& labels) {
  const NoGrad no_grad;
  const auto context = precision.forward_context();
  std::vector<Tensor> guesses;
  model.eval();
  for (const Tensor& batch : split(world.shard(x), 250)) guesses.push_back(argmax(model(batch), -1));
  model.train();
  return world.sum(sum(concat(guesses) == world.shard(labels)).to(DType::f64)).item() /
         static_cast<double>(labels.numel());
}

static nn::Sequential perceptron(std::int64_t height, std::int64_t width) {
  return nn::Sequential(nn::Flatten(), nn::Linear(height * width, 512), nn::ReLU(), nn::Linear(512, 256), nn::ReLU(),
                        nn::Linear(256, 10));
}

static nn::Sequential convolutional(std::int64_t height, std::int64_t width) {
  auto stage = [](std::int64_t in, std::int64_t out) {
    // Batch norm subtracts the mean, so a bias before it would do nothing.
    return nn::Sequential(nn::Conv2d(in, out, 3, {.padding = 1, .bias = false}), nn::BatchNorm2d(out), nn::ReLU(),
                          nn::MaxPool2d(2));
  };
  const nn::Sequential first = stage(1, 32);
  const nn::Sequential second = stage(32, 64);
  const nn::Linear hidden(64 * (height / 4) * (width / 4), 128);
  return nn::Sequential(first, second, nn::Flatten(), hidden, nn::ReLU(), nn::Linear(128, 10));
}

static void train(const support::Arguments& args) {
  dist::World world;
  support::silence_others(world);
  if (world.rank() == 0) support::check_outputs(args, {"report"});
  amp::Precision precision(args.text("precision"));
  const Device device = args.device();
  const bool is_cnn = args.text("model") == "cnn";
  if (!is_cnn && args.text("model") != "mlp")
    throw support::UsageError("--model is mlp or cnn, not " + args.text("model"));
  const std::int64_t epochs = args.is_set("epochs") ? args.integer("epochs", 1) : is_cnn ? 4 : 5;
  manual_seed(args.integer("seed"));

  const bool generated = args.is_set("generated");
  const support::ImageData data =
      generated ? support::generate_images() : support::load_fashion_mnist(args.text("data"));
  // The perceptron takes standardised pixels, and the convolutional network pixels from 0 to 1.
  const Tensor centre = is_cnn ? zeros({}, {}, device) : mean(data.train.pixels.to(device));
  const Tensor standard_deviation = is_cnn ? full({}, 255, {}, device) : sqrt(var(data.train.pixels.to(device))) + 1e-6;
  auto inputs = [&](const Tensor& pixels) { return (unsqueeze(pixels, 1).to(device) - centre) / standard_deviation; };
  const Tensor x = inputs(data.train.pixels);
  const Tensor y = data.train.labels.to(device);
  const Tensor test_x = inputs(data.test.pixels);
  const Tensor test_y = data.test.labels.to(device);

  nn::Sequential model = (is_cnn ? convolutional : perceptron)(x.size(2), x.size(3));
  model.to(device);
  precision.setup(model);
  world.join(precision, model);

  constexpr std::int64_t batch_size = 128;
  const std::int64_t batches = (x.size(0) + batch_size - 1) / batch_size;
  optim::Adam adam(model.parameters(), {.lr = 1e-3});
  adam.set_schedule(optim::cosine(epochs * batches));
  if (args.is_set("shard")) world.shard_optimizer(adam);
  auto loss = [&](const Tensor& batch) {
    return cross_entropy(model(index_select(x, 0, batch)), index_select(y, 0, batch));
  };
  const auto step = support::training_step(args, precision, adam, loss);
  support::Reporter reporter(args, "fashion_mnist", precision, model, epochs * batches, world.rank() == 0);

  std::printf("%s, %s, on %s\n", generated ? "GENERATED data (not Fashion-MNIST)" : "Fashion-MNIST",
              precision.name().c_str(), support::describe(device).c_str());
  const support::Stopwatch clock;
  double test_accuracy = 0;
  for (std::int64_t epoch = 1; epoch <= epochs; ++epoch) {
    const std::string label = "epoch " + std::to_string(epoch) + "/" + std::to_string(epochs);
    {
      support::Progress progress(label, batches);
      std::int64_t done = 0;
      for (const Tensor& batch : split(randperm(x.size(0), device), batch_size)) {
        progress.show(++done, step(support::own_part(world, batch)));
      }
    }
    test_accuracy = accuracy(world, model, precision, test_x, test_y);
    std::printf("%s  test accuracy %.2f%%  %.1f s\n", label.c_str(), 100 * test_accuracy, clock.seconds());
  }

  reporter.compare([&] { return loss(arange(std::min(batch_size, x.size(0)), {}, device)); });
  if (args.is_set("json")) {
    support::print_json({{"precision", precision.name()}, {"data", generated ? "generated" : "fashion-mnist"}},
                        {{"seconds", clock.seconds()},
                         {"test_accuracy", test_accuracy},
                         {"skipped_steps", static_cast<double>(epochs * batches - adam.step_count())}});
  }
}

int main(int argc, char** argv) {
  return support::run(
      argc, argv, "Trains a perceptron or a convolutional network on Fashion-MNIST.",
      support::training_flags(
          "fp32", {{"model", "mlp", "mlp (784-512-256-10) or cnn (two convolutions with batch norm)"},
                   {"epochs", "", "passes over the training set (default: 5, or 4 for the cnn)"},
                   {"data", "", "the folder with the four IDX files"},
                   {"shard", "", "under mpirun, divide the optimizer among the ranks", support::Takes::nothing},
                   {"generated", "", "train on generated pictures instead", support::Takes::nothing}}),
      train);
}
