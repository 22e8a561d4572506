// Trains a small transformer on the bytes of a text, or fine-tunes GPT-2. The model is in support/transformer.cpp.
#include <mantissa.h>

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <iostream>
#include <numbers>
#include <numeric>

#include "support/corpus.h"
#include "support/training.h"
#include "support/transformer.h"

using namespace mantissa;
using std::int64_t;
using support::Arguments;

/// The flags that make a run what it is. A checkpoint keeps them, so --resume needs none of them again.
static const std::vector<std::string> run_flags = {"precision", "text",    "tokens",   "gpt2",  "steps",
                                                   "batch",     "context", "layers",   "heads", "width",
                                                   "dropout",   "lr",      "in-order", "seed"};

static volatile std::sig_atomic_t interrupted = 0;

static void interrupt(int signal) {
  interrupted = signal;
  std::signal(signal, SIG_DFL);  // a second one stops the program at once
}

/// Windows start `stride` apart, around the training text as on a ring. Steps of the golden ratio of its length spread
/// every batch and every stretch of the run evenly over it, where independent draws would miss a fifth and repeat more.
static Tensor window_starts(int64_t step, int64_t batch, int64_t places, int64_t origin, int64_t stride) {
  std::vector<int64_t> starts(batch);
  for (int64_t i = 0; i < batch; ++i)
    starts[i] = static_cast<int64_t>((origin + __int128_t{step * batch + i} * stride) % places);
  return from_vector(starts, {batch});
}

/// The tokens that training takes in a second. The first steps make plans and programs, so a longer run leaves them
/// out.
class Throughput {
 public:
  Throughput(Device device, int64_t tokens_in_step) : device_(device), tokens_in_step_(tokens_in_step) {}

  void count_step() {
    if (++steps_ != warm_up_steps) return;
    synchronize(device_);
    since_warm_ = {};
  }

  double tokens_a_second() const {
    synchronize(device_);
    const bool is_warm = steps_ > warm_up_steps;
    const int64_t tokens = (is_warm ? steps_ - warm_up_steps : steps_) * tokens_in_step_;
    return static_cast<double>(tokens) / (is_warm ? since_warm_ : since_start_).seconds();
  }

 private:
  static constexpr int64_t warm_up_steps = 3;
  Device device_;
  int64_t tokens_in_step_, steps_ = 0;
  support::Stopwatch since_start_, since_warm_;
};

static optim::Moments moments_named(const std::string& name) {
  if (name == "f32") return optim::Moments::f32;
  if (name != "bf16" && name != "block8") throw support::UsageError("--moments is f32, bf16 or block8, not " + name);
  return name == "bf16" ? optim::Moments::bf16 : optim::Moments::block8;
}

static Tensor loss_on(const support::Gpt& model, const Tensor& inputs, const Tensor& targets, Reduction reduction) {
  return cross_entropy(flatten(model(inputs), 0, 1), flatten(targets), {.reduction = reduction});
}

/// The mean loss over every token but the first, in windows that do not overlap.
static double validate(const support::Gpt& model, const Tensor& tokens, int64_t batch, int64_t context) {
  const int64_t count = tokens.numel() - 1;
  Tensor total = zeros({}, DType::f64, tokens.device());
  for (int64_t done = 0; done < count;) {
    const int64_t length = std::min(context, count - done);
    const int64_t size = std::min(batch, (count - done) / length) * length;
    auto windows = [&](int64_t start) { return reshape(slice(tokens, 0, start, start + size), {-1, length}); };
    total += loss_on(model, windows(done), windows(done + 1), Reduction::sum);
    done += size;
  }
  return total.item() / static_cast<double>(count);
}

static void generate(const Arguments& args, const support::Gpt& model, const support::Corpus& corpus, Tensor ids) {
  const double temperature = args.number("temperature");
  auto recent = [&] { return unsqueeze(slice(ids, 0, -model.sizes().context), 0); };
  auto write = [&](const char* flag, const Tensor& values) {
    support::move_aside(args.text(flag));
    io::save_npy(args.text(flag), values);
  };
  if (args.is_set("logits")) write("logits", model(recent())[0].to(DType::f32));
  for (int64_t left = args.integer("generate"); left > 0; --left) {
    const Tensor logits = model.next_logits(recent())[0].to(DType::f64);
    ids = concat({ids, temperature > 0 ? multinomial(softmax(logits / temperature, 0), 1) : argmax(logits, 0, true)});
  }
  if (args.integer("generate") > 0) std::cout << '\n' << corpus.decode(ids) << "\n\n";
  if (args.is_set("output")) write("output", ids);
}

/// Fills in what depends on other flags: the files to save to and resume from, and the settings of a resumed run.
static Arguments completed(Arguments args) {
  if (args.text("resume") == "on" && !args.is_set("checkpoint"))
    throw support::UsageError("--resume needs a file, or --checkpoint");
  if (args.is_set("gpt2")) {
    if (!args.is_set("tokens"))
      throw support::UsageError("--gpt2 needs --tokens FILE, which tools/tokens.py makes from a text");
    for (const auto& [name, value] :
         {std::pair("steps", "40"), {"batch", "4"}, {"lr", "3e-5"}, {"log-every", "1"}, {"generate", "40"}}) {
      args.set_default(name, value);
    }
  }
  if (args.is_set("resume")) {
    args.set_default("checkpoint", args.text("resume"));
    std::vector<std::string> saved(run_flags.size());
    std::vector<io::Part> parts;
    parts.reserve(saved.size());
    for (std::size_t i = 0; i < saved.size(); ++i) parts.emplace_back(run_flags[i], saved[i]);
    io::load_checkpoint(args.text(args.text("resume") == "on" ? "checkpoint" : "resume"), parts);
    for (std::size_t i = 0; i < saved.size(); ++i) {
      args.set_default(run_flags[i], saved[i]);
      if (run_flags[i] == "heads" && args.text("heads") != saved[i]) {  // the one size that no weight's shape shows
        throw support::UsageError("the checkpoint has --heads " + saved[i]);
      }
    }
  }
  if (args.is_set("text") && args.is_set("tokens")) throw support::UsageError("pass --text or --tokens, not both");
  std::error_code unreachable;  // which check_outputs reports
  if (const std::string& path = args.text("checkpoint");
      std::filesystem::is_regular_file(path, unreachable) && std::filesystem::file_size(path) > 0) {
    try {
      io::load_metadata(path).at("mantissa.version");
    } catch (const std::exception&) {
      throw support::UsageError("--checkpoint would replace " + path + ", which is no checkpoint");
    }
  }
  // What is only needed after the training should not fail only then.
  args.number("temperature");
  args.integer("generate");
  return args;
}

static void train(const Arguments& given) {
  dist::World world;
  support::silence_others(world);
  const Arguments args = completed(given);
  if (world.rank() == 0) {
    support::check_outputs(args, {"checkpoint", "report", "output", "logits"}, {"text", "tokens", "gpt2"});
    if (args.text("resume") != "on") support::check_outputs(args, {"report", "output", "logits"}, {"resume"});
  }
  amp::Precision precision(args.text("precision"));
  const Device device = args.device();
  const int64_t steps = args.integer("steps");
  const int64_t batch = args.integer("batch", 1);
  const int64_t context = args.integer("context", 1);
  const int64_t log_every = args.integer("log-every", 1);
  const int64_t save_every = args.integer("save-every", 1);
  manual_seed(args.integer("seed"));

  std::optional<support::Gpt> gpt2;
  if (args.is_set("gpt2")) gpt2 = support::load_gpt2(args.text("gpt2"), args.number("dropout"));
  const support::Corpus corpus =
      args.is_set("tokens")
          ? support::Corpus{args.text("tokens"),
                            support::read_ids(args.text("tokens"), gpt2 ? gpt2->sizes().vocabulary : 1 << 24), ""}
          : support::read_text(args.text("text"));
  const int64_t length = corpus.tokens.numel();
  if (length / 10 <= context) {
    throw std::runtime_error(corpus.name + " is too short: it has " + std::to_string(length) +
                             " tokens, and the tenth that is held out must be longer than the context of " +
                             std::to_string(context));
  }
  const Tensor training = slice(corpus.tokens, 0, 0, length * 9 / 10).to(device);
  const Tensor held_out = slice(corpus.tokens, 0, length * 9 / 10).to(device);

  support::Gpt model =
      gpt2 ? *gpt2
           : support::Gpt({static_cast<int64_t>(max(corpus.tokens).item()) + 1, context, args.integer("layers", 1),
                           args.integer("heads", 1), args.integer("width", 1), false, args.number("dropout")});
  if (context > model.sizes().context)
    throw support::UsageError("--context is at most " + std::to_string(model.sizes().context));
  const Tensor prompt = !args.is_set("prompt")    ? slice(held_out, 0, 0, 16)
                        : corpus.alphabet.empty() ? support::read_ids(args.text("prompt"), model.sizes().vocabulary)
                                                  : corpus.encode(args.text("prompt"));
  model.to(device);
  precision.setup(model);
  const int64_t places = training.numel() - context;
  const int64_t origin = args.is_set("in-order") ? 0 : randint(0, places, {}).to_vector<int64_t>()[0];
  auto stride =
      args.is_set("in-order") ? context : static_cast<int64_t>(static_cast<double>(places) / std::numbers::phi);
  while (!args.is_set("in-order") && std::gcd(stride, places) > 1) ++stride;  // or the ring would close early

  std::vector<Tensor> matrices, vectors;
  for (const Tensor& parameter : model.parameters()) (parameter.dim() == 2 ? matrices : vectors).push_back(parameter);
  optim::AdamW adam(
      matrices,
      {.lr = args.number("lr"), .beta2 = 0.99, .weight_decay = 0.1, .moments = moments_named(args.text("moments"))});
  adam.add_group(vectors, {.weight_decay = 0});
  adam.set_schedule(optim::warmup(steps / 20, optim::cosine(std::max<int64_t>(steps - steps / 20, 1), 0.1)));
  const bool is_sharded = args.is_set("shard");
  if (is_sharded) world.shard_optimizer(adam);

  int64_t step = 0;
  std::string alphabet = corpus.alphabet;
  std::vector<std::string> settings(run_flags.size());
  auto parts = [&] {
    std::vector<io::Part> all{
        {"model", model}, {"adam", adam}, {"scaling", precision}, {"step", step}, {"alphabet", alphabet}};
    for (std::size_t i = 0; i < settings.size(); ++i)
      all.emplace_back(run_flags[i], settings[i] = args.text(run_flags[i]));
    return all;
  };
  std::string checkpoint = args.text("checkpoint");
  const std::string resumed = args.text("resume") == "on" ? checkpoint : args.text("resume");
  // A run replaces only its own checkpoints. That of another run is moved aside at the first save.
  bool owns_checkpoint = !resumed.empty() && support::is_same_file(resumed, checkpoint);
  auto save = [&] {
    if (world.rank() == 0 && !std::exchange(owns_checkpoint, true)) support::move_aside(checkpoint);
    if (world.rank() == 0 || is_sharded) io::save_checkpoint(checkpoint, parts());
  };
  if (!resumed.empty()) {
    io::load_checkpoint(resumed, parts());
    if (alphabet != corpus.alphabet)
      throw std::runtime_error("the checkpoint was trained on other bytes than those of " + corpus.name);
    adam.set_lr(args.number("lr"));
  }
  world.join(precision, model);

  std::printf("%s, %ld tokens of %ld kinds, %s, on %s\n", corpus.name.c_str(), static_cast<long>(length),
              static_cast<long>(model.sizes().vocabulary), precision.name().c_str(), support::describe(device).c_str());
  if (step > 0) std::printf("resuming after step %ld\n", static_cast<long>(step));
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, interrupt);
  const Tensor offsets = arange(context + 1, {}, device);
  auto loss = [&](const Tensor& inputs, const Tensor& targets) {
    return loss_on(model, inputs, targets, Reduction::mean);
  };
  const auto learn = support::training_step(args, precision, adam, loss, {.clip_norm = 1});
  auto windows_at = [&](const Tensor& starts) {
    const Tensor places_read = unsqueeze(starts.to(device), 1) + offsets;
    return reshape(index_select(training, 0, flatten(places_read)), places_read.shape());
  };
  auto anyone_stops = [&] { return world.sum(full({}, interrupted)).item() != 0; };
  std::optional<support::Reporter> reporter(std::in_place, args, "gpt", precision, model, steps, world.rank() == 0);
  const support::Stopwatch clock;
  Throughput throughput(device, batch * context);
  while (step < steps && !anyone_stops()) {
    const Tensor windows = windows_at(support::own_part(world, window_starts(step, batch, places, origin, stride)));
    const amp::StepReport report = learn(slice(windows, 1, 0, -1), slice(windows, 1, 1));
    throughput.count_step();
    if (++step % log_every == 0 || step == steps) {
      std::printf("step %ld/%ld  loss %.6f  %.2f s\n", static_cast<long>(step), static_cast<long>(steps), report.loss(),
                  clock.seconds());
    }
    if (!checkpoint.empty() && step % save_every == 0 && step < steps) save();
  }
  const double seconds = clock.seconds();
  const double tokens_a_second = throughput.tokens_a_second();
  const auto peak_bytes = static_cast<double>(memory_stats(device).peak);
  std::fflush(stdout);  // which stays the same from run to run, but for the seconds
  if (world.rank() == 0)
    std::fprintf(stderr, "%.0f tokens a second, peak memory %.1f MB\n", tokens_a_second, peak_bytes / 1e6);

  for (int n = 1; step < steps && checkpoint.empty(); ++n) {
    const std::string name = "gpt-" + std::to_string(n) + ".safetensors";
    if (world.sum(full({}, std::filesystem::exists(name))).item() == 0) checkpoint = name;
  }
  if (!checkpoint.empty()) {
    save();
    std::printf("saved step %ld: go on with --resume %s\n", static_cast<long>(step), checkpoint.c_str());
  }
  if (world.rank() != 0) return;
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, SIG_DFL);
  const Tensor last = windows_at(window_starts(step, batch, places, origin, stride));
  if (!interrupted) reporter->compare([&] { return loss(slice(last, 1, 0, -1), slice(last, 1, 1)); });
  reporter.reset();
  if (interrupted) std::raise(interrupted);

  model.eval();
  const NoGrad no_grad;
  const auto scope = precision.forward_context();
  const double val_loss = validate(model, held_out, batch, context);
  std::printf("validation loss %.4f\n", val_loss);
  generate(args, model, corpus, prompt.to(device).to(DType::i64));
  if (args.is_set("json")) {
    support::print_json({{"precision", precision.name()}},
                        {{"seconds", seconds},
                         {"val_loss", val_loss},
                         {"tokens_per_second", tokens_a_second},
                         {"peak_memory_bytes", peak_bytes},
                         {"skipped_steps", static_cast<double>(step - adam.step_count())}});
  }
}

int main(int argc, char** argv) {
  using support::Takes;
  return support::run(
      argc, argv, "Trains a transformer on the bytes of a text, or fine-tunes GPT-2, and then generates. Ctrl-C saves.",
      support::training_flags(
          "fp32", {{"text", "", "any file, gzipped or not (default: The Devil's Dictionary)"},
                   {"tokens", "", "instead of a text, an npy file of token ids"},
                   {"gpt2", "", "start from this model.safetensors; the defaults become 40 steps, batch 4, rate 3e-5"},
                   {"steps", "2000", "training steps in all"},
                   {"batch", "12", "windows in a step"},
                   {"context", "64", "tokens in a window"},
                   {"layers", "4", "blocks of a new model"},
                   {"heads", "4", "its attention heads"},
                   {"width", "128", "its width"},
                   {"dropout", "0", "the rate of dropout"},
                   {"lr", "1e-3", "the learning rate, after a warm-up of a twentieth of the steps"},
                   {"moments", "f32", "how AdamW keeps its moments: f32, bf16 or block8; give it again with --resume"},
                   {"shard", "", "under mpirun, divide the optimizer among the ranks", Takes::nothing},
                   {"in-order", "", "take the windows one after another, not spread over the text", Takes::nothing},
                   {"log-every", "100", "steps between lines of output"},
                   {"checkpoint", "", "save the run to this file"},
                   {"save-every", "500", "steps between saves"},
                   {"resume", "", "go on from this checkpoint, or from that of --checkpoint", Takes::maybe_value},
                   {"prompt", "", "the text to continue, or with --tokens an npy file"},
                   {"generate", "400", "tokens to generate"},
                   {"temperature", "0.8", "0 always takes the likeliest token"},
                   {"output", "", "write the ids of the prompt and what follows to this npy file"},
                   {"logits", "", "write the logits of the prompt to this npy file"}}),
      train);
}
