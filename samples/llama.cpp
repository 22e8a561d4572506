// Generates text with a pretrained Llama, and fine-tunes it with LoRA. The model is in support/llama.cpp.
#include "support/llama.h"

#include <mantissa.h>

#include <algorithm>
#include <cstdio>

#include "support/corpus.h"
#include "support/training.h"

using namespace mantissa;
using std::int64_t;
using support::Arguments;

/// Freezes the model, and gives the queries and the values of each layer an adapter. Returns what then trains.
static StateDict add_adapters(nn::Module& model, int64_t rank) {
  for (const auto& [path, module] : model.named_modules()) {
    if (path.ends_with(".q_proj") || path.ends_with(".v_proj"))
      model.replace_module(path, nn::LoRA(dynamic_cast<nn::Linear&>(module), {rank, 2.0 * static_cast<double>(rank)}));
  }
  StateDict trained;
  for (const auto& [path, parameter] : model.named_parameters()) {
    if (parameter.requires_grad()) trained.set(path, parameter);
  }
  return trained;
}

static void load_adapters(nn::Module& model, const StateDict& adapters, const std::string& path) {
  const StateDict saved = io::load(path);
  for (const auto& [key, parameter] : adapters) {
    if (!saved.contains(key)) throw std::runtime_error((path + " is no adapter for this model: it lacks ").append(key));
    if (key.ends_with("lora_A.weight") && saved.at(key).dim() == 2 && saved.at(key).size(0) != parameter.size(0))
      throw support::UsageError(path + " needs --rank " + std::to_string(saved.at(key).size(0)));
  }
  const nn::LoadReport report = model.load_state_dict(saved, {.strict = false});
  if (!report.unexpected_keys.empty())
    throw std::runtime_error(path + " is no adapter for this model: it has " + report.unexpected_keys.front());
}

/// Takes the windows of the text one after another, and returns the last loss.
static double fine_tune(const Arguments& args, support::Llama& model, const StateDict& adapters,
                        amp::Precision& precision, const Tensor& text) {
  const int64_t steps = args.integer("steps"), batch = args.integer("batch", 1), context = args.integer("context", 1);
  std::vector<Tensor> parameters;
  for (const auto& [path, parameter] : adapters) parameters.push_back(parameter);
  optim::AdamW adam(parameters, {.lr = args.number("lr"), .weight_decay = 0});
  auto loss = [&](const Tensor& windows) {
    return cross_entropy(flatten(model(slice(windows, 1, 0, -1)), 0, 1), flatten(slice(windows, 1, 1)));
  };
  const auto learn = support::training_step(args, precision, adam, loss, {.clip_norm = 1});
  const support::Reporter reporter(args, "llama", precision, model, steps);
  const support::Stopwatch clock;
  double last = NAN;
  for (int64_t step = 0; step < steps; ++step) {
    std::vector<Tensor> windows;
    for (int64_t i = step * batch; i < (step + 1) * batch; ++i) {
      const int64_t start = i % ((text.numel() - 1) / context) * context;
      windows.push_back(slice(text, 0, start, start + context + 1));
    }
    last = learn(stack(windows)).loss();
    std::printf("step %ld/%ld  loss %.6f  %.2f s\n", static_cast<long>(step + 1), static_cast<long>(steps), last,
                clock.seconds());
  }
  return last;
}

/// The prompt and what follows it. One step, from a token to the next, is one compiled program.
static std::vector<int64_t> generate(const support::Llama& model, const amp::Precision& precision, const Tensor& prompt,
                                     int64_t count, double temperature) {
  const auto cache = model.new_cache(1, prompt.numel() + count, precision.compute_dtype());
  auto next_after = [&](const Tensor& tokens, const Tensor& positions) {
    const Tensor logits = model(unsqueeze(tokens, 0), positions, cache)[0].to(DType::f64);
    const Tensor is_finite = all(isfinite(logits)), safe = where(is_finite, logits, 0.0);
    return where(is_finite, temperature > 0 ? multinomial(softmax(safe / temperature, 0), 1) : argmax(safe, 0, true),
                 -1);
  };
  const auto decode = compile(next_after);
  std::vector<int64_t> ids = prompt.to_vector<int64_t>();
  Tensor token;
  for (int64_t made = 0; made < count; ++made) {
    token = made == 0 ? next_after(prompt, arange(prompt.numel(), {}, prompt.device()))
                      : decode(token, arange(std::ssize(ids) - 1, std::ssize(ids), DType::i64, prompt.device()));
    ids.push_back(token.to_vector<int64_t>()[0]);
    if (ids.back() < 0)
      throw std::runtime_error("the logits are not finite: the weights are broken, or overflow in " + precision.name());
    if (std::ranges::count(model.sizes().end_tokens, ids.back()) > 0) break;
  }
  return ids;
}

static void run(const Arguments& args) {
  if (!args.is_set("model")) throw support::UsageError("--model FOLDER is needed; --help says how to get one");
  if (!args.is_set("prompt") && !args.is_set("tokens"))
    throw support::UsageError("pass --prompt to generate, --tokens to fine-tune, or both");
  if ((args.is_set("save") || args.is_set("report")) && !args.is_set("tokens"))
    throw support::UsageError("--save and --report need --tokens");
  if ((args.is_set("output") || args.is_set("logits")) && !args.is_set("prompt"))
    throw support::UsageError("--output and --logits need --prompt");
  support::check_outputs(args, {"save", "output", "logits", "report"}, {"prompt", "tokens", "adapter"});
  amp::Precision precision(args.text("precision"));
  const Device device = args.device();
  const int64_t count = args.integer("generate"), context = args.integer("context", 1);
  const double temperature = args.number("temperature");
  manual_seed(args.integer("seed"));

  support::Llama model = support::load_llama(args.text("model"));
  auto read = [&](const char* flag) {
    return args.is_set(flag) ? support::read_ids(args.text(flag), model.sizes().vocabulary).to(DType::i64).to(device)
                             : Tensor();
  };
  const Tensor prompt = read("prompt"), text = read("tokens");
  if (text.defined() && text.numel() <= context)
    throw std::runtime_error(args.text("tokens") + " must be longer than the context of " + std::to_string(context));
  if (std::max(prompt.defined() ? prompt.numel() + count : 0, text.defined() ? context : 0) > model.sizes().context)
    throw support::UsageError("the model takes at most " + std::to_string(model.sizes().context) + " tokens at a time");

  model.requires_grad_(false);
  model.to(device);
  const StateDict adapters =
      text.defined() || args.is_set("adapter") ? add_adapters(model, args.integer("rank", 1)) : StateDict();
  precision.setup(model);
  if (args.is_set("adapter")) load_adapters(model, adapters, args.text("adapter"));
  const std::string summary = to_string(model);
  std::printf("%s; %s, on %s\n", summary.substr(summary.rfind('\n') + 1).c_str(), precision.name().c_str(),
              support::describe(device).c_str());

  const support::Stopwatch clock;
  std::map<std::string, double> figures;
  auto fresh = [&](const char* flag) { return support::move_aside(args.text(flag)), args.text(flag); };
  if (text.defined()) figures["loss"] = fine_tune(args, model, adapters, precision, text);
  if (args.is_set("save")) io::save(fresh("save"), adapters);
  if (prompt.defined()) {
    const NoGrad no_grad;
    const auto scope = precision.forward_context();
    if (args.is_set("logits")) io::save_npy(fresh("logits"), model(unsqueeze(prompt, 0))[0].to(DType::f32));
    const support::Stopwatch generating;
    const std::vector<int64_t> ids = generate(model, precision, prompt, count, temperature);
    figures["tokens_per_second"] = static_cast<double>(std::ssize(ids) - prompt.numel()) / generating.seconds();
    std::printf("generated");
    for (int64_t i = prompt.numel(); i < std::ssize(ids); ++i) std::printf(" %ld", static_cast<long>(ids[i]));
    std::printf("\n");
    if (args.is_set("output")) io::save_npy(fresh("output"), from_vector(ids, {std::ssize(ids)}));
  }
  figures["seconds"] = clock.seconds();
  figures["peak_memory_bytes"] = static_cast<double>(memory_stats(device).peak);
  if (args.is_set("json")) support::print_json({{"precision", precision.name()}}, figures);
}

int main(int argc, char** argv) {
  return support::run(
      argc, argv,
      "Generates with a Llama model, and fine-tunes it with LoRA. To get a small one, and ask it something:\n"
      "  hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir smol --include '*.json' --include "
      "model.safetensors\n"
      "  tools/tokens.py encode question.txt prompt.npy --tokenizer smol --chat\n"
      "  llama --model smol --prompt prompt.npy --output answer.npy\n"
      "  tools/tokens.py decode answer.npy --tokenizer smol",
      support::training_flags("fp32", {{"model", "", "the folder with config.json and the safetensors"},
                                       {"prompt", "", "an npy file of the token ids to continue"},
                                       {"generate", "64", "tokens to generate, unless the model ends sooner"},
                                       {"temperature", "0", "0 always takes the likeliest token"},
                                       {"output", "", "write the ids of the prompt and what follows to this npy file"},
                                       {"logits", "", "write the logits of the prompt to this npy file"},
                                       {"tokens", "", "first fine-tune on this npy file of token ids"},
                                       {"steps", "20", "training steps"},
                                       {"batch", "2", "windows in a step"},
                                       {"context", "128", "tokens in a window"},
                                       {"lr", "1e-3", "the learning rate"},
                                       {"rank", "8", "of the adapters"},
                                       {"adapter", "", "start from the adapters in this file"},
                                       {"save", "", "write the trained adapters to this safetensors file"}}),
      run);
}
