// Modules with any arguments, and what fine-tuning does to a model.
#include <sstream>

#include "support/testing.h"

namespace {

struct Mixer : nn::Callable<Mixer> {
  nn::Linear q = register_module("q", nn::Linear(3, 3));
  Tensor gain = register_parameter("gain", ones({3}));

  std::pair<Tensor, int> forward(const Tensor& x, const Tensor& other, int count = 1) {
    return {matmul(q(x) * gain, other), count};
  }
  Tensor mixed(const Tensor& x) const {
    return inside([&] { return matmul(x, x); });
  }
};

struct Skip : nn::Module {
  nn::Linear fc = register_module("fc", nn::Linear(3, 3));
  Tensor forward(const Tensor& x) override { return x + fc(x); }
};

struct Tuned : nn::Module {
  Mixer mixer = register_module("mixer", Mixer());
  nn::Sequential blocks = register_module("blocks", nn::Sequential(Skip(), nn::BatchNorm(3), nn::Tanh()));
  nn::Linear head = register_module("head", nn::Linear(mixer.q.weight()));
  Tensor offset = ones({3});  // which is not registered

  Tensor forward(const Tensor& x) override { return head(blocks(mixer(x, eye(3)).first)) + offset; }
};

struct ByReference : nn::Module {
  nn::Linear& fc = register_module("fc", nn::Linear(3, 3));
};

/// Its copy constructor would not compile, which must not keep it out of a model.
struct OwnsPointers : nn::Module {
  std::vector<std::unique_ptr<int>> pointers;
};

}  // namespace

TEST_CASE("fine-tuning: a module with other arguments is pinned, kept in f32 and named like any other") {
  const Warnings warnings;
  Tuned model;
  const Tensor x = randn({3, 3});
  {
    const amp::Autocast scope({.keep_f32 = {"mixer"}});
    CHECK_EQ(model.mixer(x, x).first.dtype(), DType::f32);
    CHECK_EQ(model.mixer.mixed(x).dtype(), DType::f32);
  }
  amp::pin(model.mixer, DType::bf16);
  const auto [y, count] = model.mixer(x, x, 7);
  CHECK_EQ(y.dtype(), DType::bf16);
  CHECK_EQ(count, 7);
  CHECK(warnings.seen.empty());
}

TEST_CASE("fine-tuning: a pinned or kept module that is never entered warns, once") {
  const Tensor x = randn({3, 3});
  for (const bool pins : {true, false}) {
    const Warnings warnings;
    Tuned model;
    if (pins) amp::pin(model.mixer, DType::f32);
    const amp::Autocast scope({.keep_f32 = {pins ? "head" : "mixer"}});
    for (int i = 0; i < 2; ++i) model.mixer.forward(x, x);
    REQUIRE_EQ(warnings.seen.size(), 1);
    CHECK(warnings.seen[0].starts_with(pins ? "pin: the module \"mixer\"" : "keep_f32: the module \"mixer\""));
  }
  const Warnings warnings;
  nn::Linear layer(3, 3), unused(3, 3);
  for (nn::Linear* each : {&layer, &unused}) amp::pin(*each, DType::f32);
  optim::SGD sgd(layer.parameters());
  amp::Precision("bf16").step(sgd, [&] { return sum(layer.forward(x)); });
  CHECK_EQ(warnings.seen.size(), 1);
}

TEST_CASE("fine-tuning: walking, freezing and printing") {
  Tuned model;
  std::string paths;
  for (const auto& [path, module] : model.named_modules())
    paths += path + (dynamic_cast<nn::Linear*>(&module) ? "* " : " ");
  CHECK_EQ(paths, " mixer mixer.q* blocks blocks.0 blocks.0.fc* blocks.1 blocks.2 head* ");

  sum(model(randn({3, 3}))).backward();
  model.blocks.requires_grad_(false);
  CHECK_FALSE(model.blocks.parameters()[0].grad().defined());
  std::ostringstream out;
  out << model;
  for (const char* part : {"Tuned  ", "\n    q: Linear(weight f32[3, 3], bias f32[3])  ", "bias f32[3] frozen)  12\n",
                           "2: Activation<tanh>", "\n33 parameters, of which 15 are trainable"})
    CHECK_MESSAGE(out.str().find(part) != std::string::npos, part, out.str());
  CHECK(to_string(nn::Linear(1000, 1234)).ends_with("1,235,234 parameters, of which 1,235,234 are trainable"));
}

TEST_CASE("fine-tuning: a load that is not strict reports what it left, and is still all or nothing") {
  Tuned model;
  const Values before = values(model.state_dict());
  CHECK_ERROR(model.load_state_dict({{"mixer.gain", zeros({3})}, {"mixer.q.bias", zeros({4})}}, {.strict = false}),
              "mixer.q.bias", "[4]");
  CHECK_EQ(values(model.state_dict()), before);

  StateDict given = Tuned().state_dict();
  for (const char* key : {"mixer.gain", "head.weight"}) given.erase(key);  // the head is tied
  given.set("other", ones({2}));
  const nn::LoadReport report = model.load_state_dict(given, {.strict = false});
  CHECK(report.missing_keys == std::vector<std::string>{"mixer.gain"});
  CHECK(report.unexpected_keys == std::vector<std::string>{"other"});
  CHECK_EQ(values(model.head.weight()), values(given.at("mixer.q.weight")));
}

TEST_CASE("fine-tuning: a deep copy computes the same, and shares nothing") {
  Tuned model;
  model.replace_module("mixer.q", nn::LoRA(model.mixer.q));
  nn::init::normal_(model.named_parameters().at("mixer.q.lora_B.weight"));
  amp::pin(model.head, DType::f64);
  model.eval();
  const Tensor x = randn({3, 3});
  const Values expected = values(model(x));
  const Tuned copy = nn::deep_copy<Skip>(model);
  for (const auto& [path, tensor] : model.state_dict()) tensor.fill_(5);
  model.offset.fill_(5);
  model.train();

  CHECK_EQ(values(copy(x)), expected);
  CHECK_EQ(copy.parameters().size(), model.parameters().size());
  CHECK_FALSE(copy.head.weight().requires_grad());
  sum(copy(x)).backward();
  CHECK(copy.mixer.gain.grad().defined());
  CHECK(copy.named_parameters().at("mixer.q.lora_A.weight").grad().defined());
  CHECK_FALSE(model.mixer.gain.grad().defined());

  CHECK_ERROR(nn::deep_copy(model), "deep_copy", "\"blocks.0\"", "nn::deep_copy<Skip>(model)");
  CHECK_ERROR(nn::deep_copy(ByReference()), "deep_copy", "\"fc\"", "by value");
  CHECK_ERROR(nn::deep_copy(static_cast<const nn::Module&>(model)), "deep_copy", "is a Tuned");
  CHECK_EQ(nn::Sequential(OwnsPointers()).size(), 1);
}

TEST_CASE(
    "fine-tuning: a model is built from a dict with no draws, and takes over the tensors that nothing else holds") {
  const Tuned original;
  StateDict kept = original.state_dict(), given;
  for (const auto& [key, tensor] : kept) given.set(key, key.starts_with("blocks.0") ? tensor.to(DType::bf16) : tensor);
  const std::size_t live = memory_stats({}).in_use;
  manual_seed(0);
  const Tuned model = nn::from_state_dict(std::move(given), [] { return Tuned(); });
  const Values next = values(rand({2}));
  manual_seed(0);
  CHECK_EQ(next, values(rand({2})));
  CHECK_EQ(model.named_parameters().at("blocks.0.fc.weight").dtype(), DType::bf16);
  const Tensor x = randn({3, 3});
  CHECK_CLOSE(values(model(x)), values(original(x)), 0.05, 0.02);
  model.state_dict().at("mixer.gain").fill_(3);
  CHECK_EQ(values(original.mixer.gain), Values{1, 1, 1});

  StateDict large{{"weight", ones({1000, 1000})}};
  const nn::Linear layer =
      nn::from_state_dict(std::move(large), [] { return nn::Linear(1000, 1000, {.bias = false}); });
  CHECK_LT(memory_stats({}).in_use - live, 5'000'000);
  CHECK_ERROR(nn::from_state_dict({}, [] { return nn::Linear(2, 2); }), "from_state_dict", "weight");
  CHECK_NE(values(nn::Linear(2, 2).weight())[0], 0);
}

TEST_CASE("fine-tuning: LoRA starts as its base, trains alone in every mode, and merges") {
  for (const std::string& mode : all_modes) {
    for (const Device device : test_devices(mode)) {
      INFO(mode, " on ", device);
      manual_seed(0);
      Skip model;
      model.to(device);
      const Tensor x = randn({4, 3}, {}, device);
      const Values before = values(model(x));
      const nn::LoRA lora = model.replace_module("fc", nn::LoRA(model.fc, {.rank = 2, .alpha = 4}));
      CHECK_EQ(values(model(x)), before);
      CHECK_ERROR(nn::LoRA(model.fc), "LoRA", "has one already");

      amp::Precision precision(mode,
                               {.scaler = amp::GradScaler({.init_scale = 8, .enabled = mode.starts_with("fp16")})});
      precision.setup(model);
      const Values base = values(model.fc.weight());
      optim::Adam adam(model.parameters(), {.lr = 0.03});
      const auto step = precision.compile(adam, [&] { return mean(square(model(x))); });
      const double first = step().loss();
      for (int i = 0; i < 5; ++i) step();
      CHECK_LT(step().loss(), 0.9 * first);
      CHECK_EQ(values(model.named_parameters().at("fc.base_layer.weight")), base);

      precision.teardown();
      const Values adapted = values(model(x));
      model.replace_module("fc", lora.merge());
      CHECK_CLOSE(values(model(x)), adapted, 1e-5, 1e-5);
      CHECK_EQ(model.parameters().size(), 2);
    }
  }
}

TEST_CASE("fine-tuning: a compiled function casts a frozen weight once, and again when it has changed") {
  nn::Linear layer(3, 3, {.bias = false});
  layer.requires_grad_(false);
  const amp::Autocast scope({.dtype = DType::bf16});
  const Tensor x = randn({2, 3}, DType::bf16);
  const auto function = compile([&](const Tensor& input) { return layer(input); });
  CHECK_EQ(values(function(x)), values(layer(x)));
  CHECK_EQ(function.listing().find("= cast"), std::string::npos);
  layer.weight() *= 2;
  CHECK_EQ(values(function(x)), values(layer(x)));
}

TEST_CASE("fine-tuning: what would silently be the wrong model is reported") {
  struct Tied : nn::Module {
    nn::Embedding tokens = register_module("tokens", nn::Embedding(5, 3));
    nn::Linear head = register_module("head", nn::Linear(tokens.weight()));
    Tensor forward(const Tensor& ids) override { return head(tokens(ids)); }
  } net;
  net.eval();
  const Warnings warnings;
  const nn::LoRA adapter = net.replace_module("head", nn::LoRA(net.head));
  CHECK_FALSE(adapter.is_training());
  CHECK_ERROR(adapter.merge(), "tied", "\"tokens.weight\"");
  net(arange(2));
  CHECK(warnings.seen.empty());

  net.replace_module("tokens", nn::Embedding(5, 3));  // and not assigned to the member
  for (int i = 0; i < 2; ++i) net(arange(2));
  REQUIRE_EQ(warnings.seen.size(), 1);
  CHECK_NE(warnings.seen[0].find("\"tokens\" was replaced"), std::string::npos);

  struct WithTarget : nn::Module {
    nn::Linear target{4, 2};
  };
  CHECK_ERROR(nn::from_state_dict({}, [] { return WithTarget(); }), "f32[2, 4]", "not registered");
}
