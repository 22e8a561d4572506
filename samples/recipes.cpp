// Trains one small transformer under several low-precision recipes, from the same weights and on the same batches, and
// shows how far each ends from fp32.
#include <mantissa.h>

#include <algorithm>
#include <cstdio>
#include <sstream>

#include "support/corpus.h"
#include "support/plot.h"
#include "support/training.h"
#include "support/transformer.h"

using namespace mantissa;
using std::int64_t;
using support::Arguments;

/// A recipe of our own: weights of -1, 0 and 1 times their mean size, with inputs and gradients in 8-bit integers.
static amp::Recipe ternary() {
  auto three_levels = [](const Tensor& weight, int64_t /*axis*/) {
    const Tensor scale = mean(abs(weight)) + 1e-12;
    return clamp(round(weight / scale), -1, 1) * scale;
  };
  amp::Recipe recipe = amp::Recipe::of({.weights = {.function = three_levels},
                                        .activations = {Format::integer(8)},
                                        .gradients = {Format::integer(8), Rounding::stochastic}});
  recipe.layers = {"h"};  // the blocks, so that the output layer stays in bf16
  return recipe;
}

/// Any mode, our own recipe, or nvfp4 without one of its two safeguards.
static amp::Precision precision_named(const std::string& name) {
  amp::Recipe recipe = amp::Recipe::named("nvfp4");
  if (name == "ternary") {
    recipe = ternary();
  } else if (name == "nvfp4-nearest") {
    recipe.input_gradient.gradient.rounding = recipe.weight_gradient.gradient.rounding = Rounding::nearest;
  } else if (name == "nvfp4-no-hadamard") {
    recipe.weight_gradient.transform = amp::Transform::none;
  } else {
    return amp::Precision(name);
  }
  return amp::Precision("bf16", {.recipe = recipe});
}

constexpr int64_t batch = 12, context = 64;

struct Run {
  Tensor losses;  // of each step
  double validation_loss;
};

static Run train(const Arguments& args, const support::Corpus& corpus, const std::string& name, int64_t seed) {
  const int64_t steps = args.integer("steps", 1), held_out = corpus.tokens.numel() * 9 / 10;
  const Device device = args.device();
  const Tensor tokens = corpus.tokens.to(device), offsets = arange(context + 1, {}, device);
  manual_seed(seed);
  const Tensor starts = randint(0, held_out - context, {steps, batch, 1}).to(device);  // before any recipe draws
  support::Gpt model({std::ssize(corpus.alphabet), context, args.integer("layers", 1), 4, args.integer("width", 1)});
  model.to(device);
  amp::Precision precision = precision_named(name);
  precision.setup(model);
  optim::AdamW adam(model.parameters(), {.lr = args.number("lr"), .beta2 = 0.99});
  adam.set_schedule(optim::warmup(steps / 20, optim::cosine(steps - steps / 20, 0.1)));

  auto loss = [&](const Tensor& windows) {
    return cross_entropy(flatten(model(slice(windows, 1, 0, -1)), 0, 1), flatten(slice(windows, 1, 1)));
  };
  const auto learn = support::training_step(args, precision, adam, loss, {.clip_norm = 1});
  support::Progress progress(name, steps);
  std::vector<double> losses;
  for (int64_t step = 0; step < steps; ++step) {
    const amp::StepReport report = learn(tokens[starts[step] + offsets]);
    losses.push_back(report.loss());
    progress.show(step + 1, report);
  }

  const NoGrad no_grad;
  const auto scope = precision.forward_context();
  const int64_t batches = std::min<int64_t>(steps, 50);
  const Tensor places =
      linspace(held_out, tokens.numel() - context - 1, batches * batch, DType::f64, device).to(DType::i64);
  double total = 0;
  for (const Tensor& each : split(unsqueeze(places, 1), batch, 0)) total += loss(tokens[each + offsets]).item();
  return {tensor(losses, DType::f64), total / static_cast<double>(batches)};
}

/// The means of up to 40 stretches of the steps.
static support::Series smoothed(const std::string& name, const Tensor& losses) {
  support::Series series{name};
  double step = 0;
  for (const Tensor& stretch : split(losses, (losses.numel() + 39) / 40, 0))
    series.points.emplace_back(step += static_cast<double>(stretch.numel()), mean(stretch).item());
  return series;
}

static void compare(const Arguments& args) {
  support::check_outputs(args, {"plot"}, {"text"});
  std::vector<std::string> names{"fp32"};
  std::istringstream list(args.text("precision"));
  for (std::string name; std::getline(list, name, ',');) {
    precision_named(name);  // a misspelt one should not fail only after the others have run
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  const support::Corpus corpus = support::read_text(args.text("text"));
  if (corpus.tokens.numel() / 10 <= context)
    throw std::runtime_error(corpus.name + " is too short: its last tenth must have more than 64 bytes");
  const int64_t seeds = args.integer("seeds", 1);
  std::printf("%s, on %s, %ld seed%s\n\n%-18s %15s %12s %19s %9s\n", corpus.name.c_str(),
              support::describe(args.device()).c_str(), static_cast<long>(seeds), seeds == 1 ? "" : "s", "recipe",
              "validation loss", "gap to fp32", "least and greatest", "seconds");

  support::Panel curves{"training loss", {}, INFINITY, 0}, gaps{"its gap to fp32", {}, -0.02, 0.02};
  Tensor fp32_losses, fp32_ends;
  std::map<std::string, double> figures;
  const support::Stopwatch whole;
  for (const std::string& name : names) {
    const support::Stopwatch clock;
    std::vector<Tensor> runs;
    std::vector<double> validation_losses;
    for (int64_t i = 0; i < seeds; ++i) {
      const Run run = train(args, corpus, name, args.integer("seed") + i);
      runs.push_back(run.losses);
      validation_losses.push_back(run.validation_loss);
    }
    const Tensor losses = mean(stack(runs), 0), ends = tensor(validation_losses, DType::f64);
    if (name == "fp32") {
      fp32_losses = losses;
      fp32_ends = ends;
    }
    const Tensor gap = ends - fp32_ends;
    std::printf("%-18s %15.4f %+12.4f %+10.4f %+8.4f %9.1f\n", name.c_str(), mean(ends).item(), mean(gap).item(),
                min(gap).item(), max(gap).item(), clock.seconds() / static_cast<double>(seeds));
    figures = {{"val_loss", mean(ends).item()}, {"gap", mean(gap).item()}, {"seconds", whole.seconds()}};
    for (const auto& [step, value] : curves.curves.emplace_back(smoothed(name, losses)).points) {
      curves.low = std::min(curves.low, value - 0.05);
      curves.high = std::max(curves.high, std::min(value + 0.05, curves.low + 1.2));
    }
    for (const auto& [step, value] : gaps.curves.emplace_back(smoothed(name, losses - fp32_losses)).points)
      gaps.high = std::max(gaps.high, std::min(1.05 * value, 0.5));
  }
  curves.high = std::min(curves.high, curves.low + 1.2);  // the first steps would squeeze the rest
  if (args.is_set("plot")) support::write_text(args.text("plot"), support::svg_panels({curves, gaps}, "step"));
  if (args.is_set("json")) support::print_json({{"precision", names.back()}}, figures);
}

int main(int argc, char** argv) {
  return support::run(
      argc, argv,
      "Trains a small transformer in fp32, and under each recipe that --precision lists with commas. Besides the\n"
      "modes, those may be ternary, nvfp4-nearest and nvfp4-no-hadamard. --json reports the last.",
      support::training_flags("bf16,fp8,fp8-block,mxfp8,mxfp4,nvfp4,nvfp4-nearest,nvfp4-no-hadamard,ternary",
                              {{"text", "", "any file, gzipped or not (default: The Devil's Dictionary)"},
                               {"steps", "800", "training steps, of 12 windows of 64 bytes"},
                               {"seeds", "1", "runs of each recipe, from --seed on"},
                               {"layers", "2", "blocks of the model"},
                               {"width", "64", "its width, a multiple of 4"},
                               {"lr", "5e-3", "the learning rate, after a warm-up of a twentieth of the steps"},
                               {"plot", "", "draw the curves to this SVG file"}},
                              {"report"}),
      compare);
}
