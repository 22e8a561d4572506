#include <random>

#include "support/allocations.h"
#include "support/testing.h"

namespace {

/// A random graph over tensors of [batch, width]. The seed fixes its ops.
struct RandomGraph : nn::Module {
  RandomGraph(unsigned graph, int64_t width) : seed(graph), w(register_parameter("w", 0.3 * randn({width, width}))) {
    register_module("layers", layers = nn::Sequential(nn::Linear(width, width), nn::BatchNorm(width),
                                                      nn::LayerNorm(width), nn::Dropout(0.2)));
  }
  unsigned seed;
  Tensor w;
  nn::Sequential layers;

  Tensor forward(const Tensor& x) override {
    std::minstd_rand random(seed);
    Tensors made{layers[0](x)};
    for (int i = 0; i < 10; ++i) {
      const Tensor a = made.back();
      const Tensor b = made[random() % made.size()];
      const std::function<Tensor()> ops[] = {
          [&] { return layers[random() % 4](a); },
          [&] { return layers[random() % 4](b) + a; },
          [&] { return gelu(linear(a, w)) * b; },
          [&] { return tanh(matmul(a, transpose(w, 0, 1))) + x; },
          [&] { return relu(a - mean(b, 0)) + sigmoid(a); },
          [&] { return where(a > b, a, 0.5 * b).to(random() % 2 == 0 ? DType::bf16 : DType::f16); },
          [&] { return exp(-square(a)) + 0.1 * randn(a.shape(), {}, a.device()); },
          [&] { return attention(a, b, b, {.causal = true, .dropout = 0.1, .align = Align::start}); },
          [&] {
            return concat({slice(a, 1, 2), slice(b, 1, 0, 2)}, 1) * linspace(0, 1, a.size(1), {}, a.device());
          },
          [&] { return recompute([this](const Tensor& t) { return layers(t); }, a); },
          [&] { return transpose(softmax(transpose(a, 0, 1), -1), 0, 1) + b[0]; },
          [&] { return a + grad(sum(sin(linear(b, w))), {b}, {.create_graph = true})[0]; },
      };
      made.push_back(ops[random() % std::size(ops)]());
    }
    return made.back();
  }
};

struct SummingDescent : optim::Optimizer {
  explicit SummingDescent(const Tensors& weights) : Optimizer(weights, 0.01) {}
  void update() override {
    for (const Tensor& w : parameters()) {
      if (w.grad().defined()) w -= current_lr() * (state(w, "sum") += w.grad());
    }
  }
};

/// Trains through skips, a new rate, a second shape and a restored state, and carries two hidden states from step to
/// step: one as an argument and one in a variable.
/// `is_compiled` says which steps to replay.
Values train(const std::string& mode, unsigned seed, Device device, const std::function<bool(int)>& is_compiled) {
  manual_seed(seed);
  const int64_t width = seed % 5 == 0 && !device.is_cuda() ? 70 : 5;
  RandomGraph model(seed, width);
  model.to(device);
  amp::Precision precision(
      mode, {.scaler = amp::GradScaler({.init_scale = 64, .growth_interval = 2, .enabled = mode.starts_with("fp16")}),
             .weight_update = static_cast<amp::WeightUpdate>(seed % 3)});
  precision.setup(model);
  const Tensors weights = model.parameters();
  const std::shared_ptr<optim::Optimizer> choices[] = {
      std::make_shared<optim::AdamW>(weights),
      std::make_shared<optim::SGD>(weights, optim::SGDOptions{.momentum = 0.9}),
      std::make_shared<optim::Adam>(Tensors(weights.begin() + 1, weights.end())),
      std::make_shared<optim::LBFGS>(weights, optim::LBFGSOptions{.max_iter = 2}),
      std::make_shared<SummingDescent>(weights)};
  optim::Optimizer& optimizer = *choices[seed / 3 % 5];
  optimizer.set_schedule(optim::warmup(2, optim::cosine(10)));

  Values seen;
  amp::StepOptions options{.clip_norm = seed % 2 * 0.5};
  if (seed % 4 == 0) options.micro_batches = {1, 2};
  if (seed % 7 == 0) options.on_gradients = [&] { seen.push_back(weights[1].grad().numel()); };
  Tensor passed = zeros({width}, {}, device), captured = passed;
  auto closure = [&](int64_t part, const Tensor& x, const Tensor& labels, const Tensor& hidden) {
    captured = captured.detach();
    const Tensor logits = model(x + part + hidden * captured + hidden);
    const Tensor bounded = where(isfinite(logits), tanh(logits), 0).to(x.dtype());
    passed = bounded[0].detach();
    captured = bounded[1];
    return std::pair(cross_entropy(logits, labels), logits);
  };
  const auto compiled = precision.compile(optimizer, closure, options);

  std::vector<amp::StepReport> reports;
  Tensors kept;
  StateDict saved[3];
  for (int i = 0; i < 8; ++i) {
    const int64_t batch = i == 5 ? 3 : 2 * width + 1;
    const Tensor x = randn({batch, width}, {}, device) * (i == 2 ? INFINITY : 1);
    const Tensor labels = randint(0, width, {batch}, DType::i64, device);
    const Tensor hidden = passed;
    reports.push_back(is_compiled(i)
                          ? compiled(x, labels, passed)
                          : precision.step(
                                optimizer, [&](int64_t part) { return closure(part, x, labels, hidden); }, options));
    kept.insert(kept.end(), {weights[1].grad(), passed, captured});
    if (i == 1) {
      for (const auto& [name, tensor] : model.state_dict()) saved[0].set(name, clone(tensor));
      saved[1] = optimizer.state_dict();
      saved[2] = precision.state_dict();
    } else if (i == 3) {
      optimizer.set_lr(0.02);
    } else if (i == 6) {
      model.load_state_dict(saved[0]);
      optimizer.load_state_dict(saved[1]);
      precision.load_state_dict(saved[2]);
    }
  }

  auto add = [&](const Values& more) { seen.insert(seen.end(), more.begin(), more.end()); };
  for (const amp::StepReport& r : reports) {
    add({r.loss(), r.scale(), r.grad_norm(), static_cast<double>(r.skip_reason()), static_cast<double>(r.saturated())});
    add(values(r.outputs()));
  }
  if (weights[0].grad().defined()) kept.push_back(weights[0].grad());
  for (const Values& more : {values(kept), values(model.state_dict()), values(optimizer.state_dict()),
                             values(precision.state_dict()), values(rand({1}))})
    add(more);
  CHECK_GT(optimizer.step_count(), 0);
  return seen;
}

}  // namespace

TEST_CASE("compiled step: on random graphs, in every mode, replay is eager execution to the bit") {
#ifdef MANTISSA_SANITIZED
  constexpr int graphs = 5;  // one of which is wide, and a sanitizer checks every load of its products
#else
  constexpr int graphs = 15;
#endif
  unsigned seed = 0;
  for (const std::string& mode : all_modes) {
    for (const Device device : test_devices(mode)) {
      for (int graph = 0; graph < (device.is_cuda() ? 1 : graphs); ++graph) {
        ++seed;
        INFO(mode, " on ", device, ", seed ", seed);
        const Values eager = train(mode, seed, device, [](int) { return false; });
        CHECK(same(train(mode, seed, device, [&](int step) { return seed % 2 == 0 || step != 4; }), eager));
      }
    }
  }
}

TEST_CASE("compiled step: a replay on the CPU allocates nothing" * doctest::skip(!counts_allocations)) {
  for (const std::string& mode : all_modes) {
    INFO(mode);
    nn::Sequential model(nn::Conv2d(1, 8, 3), nn::BatchNorm(8), nn::ReLU(), nn::MaxPool2d(2), nn::Flatten(),
                         nn::Dropout(), nn::Linear(8 * 7 * 7, 64), nn::LayerNorm(64), nn::Linear(64, 10));
    amp::Precision precision(mode);
    precision.setup(model);
    optim::AdamW adam(model.parameters());
    adam.set_schedule(optim::cosine(10));
    const auto step = precision.compile(adam,
                                        [&](const Tensor& x, const Tensor& y) {
                                          const Tensor logits = model(x);
                                          return std::pair(cross_entropy(attention(logits, logits, logits), y), logits);
                                        },
                                        {.clip_norm = 1});
    const Tensor x = randn({32, 1, 16, 16});
    const Tensor y = randint(0, 10, {32});
    const Threads two(2);
    int64_t before = allocations;
    amp::StepReport report = step(x, y);
    CHECK_GT(allocations - before, 0);
    before = allocations;
    for (int i = 0; i < 3; ++i) report = step(x, y);
    const int64_t made = allocations - before;
    CHECK_EQ(made, 0);
  }
}

TEST_CASE("compiled step: a bad label throws on replay, and leaves the weights and statistics alone") {
  for (const Device device : test_devices()) {
    nn::Sequential model(nn::BatchNorm(2), nn::Linear(2, 3));
    model.to(device);
    optim::Adam adam(model.parameters());
    const auto step = amp::Precision("fp32").compile(adam, [&](const Tensor& y) {
      return cross_entropy(model(randn({2, 2}, {}, device)), y);
    });
    auto labels = [&](double last) { return tensor({0, last}, {2}, DType::i64, device); };
    for (int i = 0; i < 2; ++i) CHECK(step(labels(2)).applied());
    const Values before = values(model.state_dict());
    CHECK_ERROR(step(labels(3)).loss(), "cross_entropy", "index 3");
    CHECK_EQ(values(model.state_dict()), before);
    CHECK(step(labels(1)).applied());
    CHECK_EQ(adam.step_count(), 3);
    CHECK_EQ(step.recordings(), 1);
  }
}

TEST_CASE("compiled step: follows new groups, schedules and frozen weights, and counts skips") {
  const Tensor a = parameter(zeros({}));
  const Tensor b = parameter(zeros({}));
  const Tensor x = parameter(ones({}));
  optim::SGD sgd({a}, {.lr = 1});
  const auto step = amp::Precision("fp32").compile(sgd, [&](const Tensor& in) { return in * (a + b); });
  auto after = [&] { return step(x), values(Tensors{a, b}); };
  CHECK_EQ(after(), Values{-1, 0});
  CHECK_EQ(after(), Values{-2, 0});
  CHECK_EQ(values(Tensors{b.grad(), x.grad()}), Values{2, -1});  // outside the optimizer, they add up
  sgd.add_group({b});
  CHECK_EQ(after(), Values{-3, -1});
  sgd.set_schedule([](const Tensor& steps) { return steps; });
  CHECK_EQ(after(), Values{-6, -4});
  a.requires_grad_(false);
  CHECK_EQ(after(), Values{-6, -8});
  for (int i = 0; i < 99; ++i) step(full({}, NAN));
  CHECK_ERROR(step(full({}, NAN)), "100 steps", "forward");
}

TEST_CASE("compiled step: two steps share one scale") {
  const Tensor a = parameter(ones({}));
  const Tensor b = parameter(ones({}));
  optim::SGD first({a});
  optim::SGD second({b});
  const amp::Precision precision("fp16", {.scaler = amp::GradScaler({.init_scale = 8})});
  const auto last = precision.compile(second, [&] { return b * b; });
  const auto early = precision.compile(first, [&](const Tensor& x) { return sqrt(a * x); }, {.adjust_scale = false});
  last();
  for (const auto& [x, scale] : {std::pair(1, 8), {0, 4}, {1, 4}, {0, 2}}) {
    early(full({}, x));
    last();
    CHECK_EQ(precision.scale(), scale);
  }
}

TEST_CASE("compiled step: what cannot be replayed is refused by name") {
  const Tensor w = parameter(ones({}));
  optim::SGD sgd({w});
  amp::Precision precision("fp16");
  CHECK_ERROR(precision.compile(sgd, [&] { return w * w.item(); })(), "item", "host");
  CHECK_ERROR(precision.compile(sgd, [&] { return square(w).backward(), square(w); })(), "backward");
  CHECK_ERROR(precision.compile(sgd, [&] { return std::nullopt; })(), "no loss");
  CHECK_ERROR(precision.compile(sgd, [&] { return sgd.set_lr(1), square(w); })(), "set_lr");
  CHECK_ERROR(precision.compile(sgd, [&](const Tensor& x) { return x * w; })(exp(w)), "result of exp", "detach");
  CHECK_ERROR(precision.compile(sgd, [&](const Tensor& x) { return x * w; })(w), "a parameter");
  sgd.set_schedule([](const Tensor& steps) { return full({}, steps.item()); });
  CHECK_ERROR(precision.compile(sgd, [&] { return square(w); })(), "item");
  CHECK_FALSE(w.grad().defined());
  CHECK_EQ(values(Tensors{w, full({}, precision.scale())}), Values{1, 65536});
}
