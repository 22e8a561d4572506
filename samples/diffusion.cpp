// A diffusion model of Fashion-MNIST. At a time t from 0 to 1, a picture x is mixed with noise e into
// cos(a) x + sin(a) e, where a = t pi / 2. A U-Net learns that mixture's velocity, cos(a) e - sin(a) x (Salimans and
// Ho, 2022). Following the velocity backward from pure noise then makes a new picture.
#include <mantissa.h>

#include <cstdio>
#include <numbers>

#include "support/images.h"
#include "support/png.h"
#include "support/training.h"

using namespace mantissa;
using std::int64_t;

constexpr int64_t classes = 10, condition_width = 64;

/// Two convolutions with a shortcut. Between them, each channel learns of the time and the class.
struct Residual : nn::Callable<Residual> {
  explicit Residual(int64_t channels)
      : first_norm(register_module("first_norm", nn::GroupNorm(4, channels))),
        second_norm(register_module("second_norm", nn::GroupNorm(4, channels))),
        first(register_module("first", nn::Conv2d(channels, channels, 3, {.padding = 1}))),
        second(register_module("second", nn::Conv2d(channels, channels, 3, {.padding = 1}))),
        shift(register_module("shift", nn::Linear(condition_width, channels))) {}

  nn::GroupNorm first_norm, second_norm;
  nn::Conv2d first, second;
  nn::Linear shift;

  Tensor forward(const Tensor& x, const Tensor& condition) const {
    const Tensor y = second_norm(first(silu(first_norm(x)))) + reshape(shift(condition), {x.size(0), -1, 1, 1});
    return x + second(silu(y));
  }
};

/// It halves the picture twice and doubles it twice, and adds what it had at each size on the way down.
struct UNet : nn::Callable<UNet> {
  explicit UNet(int64_t channels) : c(channels) {}

  int64_t c;
  nn::Linear time = register_module("time", nn::Linear(32, condition_width));
  nn::Embedding label = register_module("label", nn::Embedding(classes, condition_width));
  nn::Conv2d in = register_module("in", nn::Conv2d(1, c, 3, {.padding = 1}));
  nn::Conv2d to_half = register_module("to_half", nn::Conv2d(c, 2 * c, 3, {.stride = 2, .padding = 1}));
  Residual half_down = register_module("half_down", Residual(2 * c));
  nn::Conv2d to_quarter = register_module("to_quarter", nn::Conv2d(2 * c, 4 * c, 3, {.stride = 2, .padding = 1}));
  Residual bottom = register_module("bottom", Residual(4 * c));
  Residual turn = register_module("turn", Residual(4 * c));
  nn::ConvTranspose2d from_quarter =
      register_module("from_quarter", nn::ConvTranspose2d(4 * c, 2 * c, 2, {.stride = 2}));
  Residual half_up = register_module("half_up", Residual(2 * c));
  nn::ConvTranspose2d from_half = register_module("from_half", nn::ConvTranspose2d(2 * c, c, 2, {.stride = 2}));
  Residual top = register_module("top", Residual(c));
  nn::Conv2d out = register_module("out", nn::Conv2d(c, 1, 3, {.padding = 1}));

  Tensor forward(const Tensor& x, const Tensor& t, const Tensor& labels) const {
    const Tensor phases = unsqueeze(t, 1) * exp(linspace(0, 4, 16, t.dtype(), t.device()));
    const Tensor condition = silu(time(concat({sin(phases), cos(phases)}, 1)) + label(labels));
    const Tensor whole = in(x);
    const Tensor half = half_down(to_half(whole), condition);
    const Tensor quarter = turn(bottom(to_quarter(half), condition), condition);
    return out(top(whole + from_half(half_up(half + from_quarter(quarter), condition)), condition));
  }
};

static Tensor angles_at(const Tensor& t) { return reshape(t, {-1, 1, 1, 1}) * (std::numbers::pi / 2); }

/// Each step guesses the picture and the noise, and mixes them again for an earlier time (Song and others, 2021).
static Tensor generate(const UNet& model, const Tensor& labels, Shape shape, int64_t steps) {
  shape[0] = labels.numel();
  Tensor x = randn(shape, {}, labels.device());
  for (int64_t left = steps; left > 0; --left) {
    const Tensor t = full({shape[0]}, static_cast<double>(left) / static_cast<double>(steps), {}, x.device());
    const Tensor now = angles_at(t), next = angles_at(t - 1 / static_cast<double>(steps));
    const Tensor picture = clamp(cos(now) * x - sin(now) * model(x, t, labels), -1, 1);
    x = cos(next) * picture + sin(next) * (x - cos(now) * picture) / sin(now);
  }
  return x;
}

/// The pictures side by side, a class in each column.
static Tensor as_sheet(const Tensor& pictures) {
  const Tensor framed = pad(round(127.5 * (pictures.to(DType::f32) + 1)).to(DType::u8), {1, 1, 1, 1});
  const Tensor grid = reshape(framed, {-1, classes, framed.size(2), framed.size(3)});
  return reshape(transpose(grid, 1, 2), {-1, classes * framed.size(3)});
}

static void train(const support::Arguments& args) {
  support::check_outputs(args, {"sheet", "report"});
  amp::Precision precision(args.text("precision"));
  const Device device = args.device();
  const int64_t steps = args.integer("steps", 1), rows = args.integer("rows", 1);
  const int64_t sampling_steps = args.integer("sampling-steps", 1);
  manual_seed(args.integer("seed"));

  const bool generated = args.is_set("generated");
  const support::Images data =
      (generated ? support::generate_images() : support::load_fashion_mnist(args.text("data"))).train;
  if (data.pixels.size(1) % 4 != 0 || data.pixels.size(2) % 4 != 0)
    throw std::runtime_error("the pictures are halved twice, so their sides must be multiples of 4");
  const Tensor pictures = unsqueeze(data.pixels.to(device), 1) / 127.5 - 1, labels = data.labels.to(device);
  io::Batches batches(pictures.size(0), args.integer("batch", 1), {.drop_last = true, .device = device});

  UNet model(args.integer("channels", 4));
  model.to(device);
  precision.setup(model);
  optim::Adam adam(model.parameters(), {.lr = args.number("lr")});
  adam.set_schedule(optim::warmup(steps / 20, optim::cosine(steps - steps / 20)));
  auto loss = [&](const Tensor& batch) {
    const Tensor x = pictures[batch], noise = randn_like(x);
    const Tensor t = rand({x.size(0)}, {}, device), angles = angles_at(t);
    return mse_loss(model(cos(angles) * x + sin(angles) * noise, t, labels[batch]),
                    cos(angles) * noise - sin(angles) * x);
  };
  const auto learn = support::training_step(args, precision, adam, loss, {.clip_norm = 1});

  std::printf("%s, %s, on %s\n", generated ? "GENERATED data (not Fashion-MNIST)" : "Fashion-MNIST",
              precision.name().c_str(), support::describe(device).c_str());
  const support::Stopwatch clock;
  double recent_loss = 0;
  {
    const support::Reporter reporter(args, "diffusion", precision, model, steps);
    std::vector<amp::StepReport> recent;
    for (int64_t step = 1; step <= steps; ++step) {
      recent.push_back(learn(batches.next()));
      if (step % 100 != 0 && step != steps) continue;
      recent_loss = 0;
      for (const amp::StepReport& report : recent) recent_loss += report.loss() / static_cast<double>(recent.size());
      recent.clear();
      std::printf("step %ld/%ld  loss %.4f  %.1f s\n", static_cast<long>(step), static_cast<long>(steps), recent_loss,
                  clock.seconds());
    }
  }
  const double seconds = clock.seconds();

  const NoGrad no_grad;
  const auto scope = precision.forward_context();
  const Tensor wanted = flatten(expand(arange(classes, {}, device), {rows, classes}));
  support::write_text(args.text("sheet"),
                      support::encode_png(as_sheet(generate(model, wanted, pictures.shape(), sampling_steps))));
  std::printf("wrote %s\n", args.text("sheet").c_str());
  if (args.is_set("json"))
    support::print_json({{"precision", precision.name()}}, {{"seconds", seconds}, {"loss", recent_loss}});
}

int main(int argc, char** argv) {
  return support::run(argc, argv, "Trains a diffusion model on Fashion-MNIST, and draws a sheet of new pictures.",
                      support::training_flags(
                          "fp32", {{"steps", "2000", "training steps"},
                                   {"batch", "32", "pictures in a step"},
                                   {"channels", "16", "of the U-Net at full size; a multiple of 4"},
                                   {"lr", "3e-3", "the learning rate, after a warm-up"},
                                   {"sheet", "diffusion.png", "the PNG file to write"},
                                   {"rows", "6", "of that sheet"},
                                   {"sampling-steps", "30", "from noise to a picture"},
                                   {"data", "", "the folder with the four IDX files"},
                                   {"generated", "", "train on generated pictures instead", support::Takes::nothing}}),
                      train);
}
