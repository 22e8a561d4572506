#include "cpu/runtime.h"
#include "support/testing.h"

namespace {

// The networks of tools/make_model_fixtures.py.

struct Transformer : nn::Module {
  nn::Embedding tokens = register_module("tokens", nn::Embedding(7, 6, {.padding_idx = 0}));
  nn::LayerNorm norm1 = register_module("norm1", nn::LayerNorm(6));
  nn::RMSNorm norm2 = register_module("norm2", nn::RMSNorm(6));
  nn::Linear qkv = register_module("qkv", nn::Linear(6, 18));
  nn::Linear up = register_module("up", nn::Linear(6, 6));
  nn::Linear head = register_module("head", nn::Linear(tokens.weight()));

  Tensor forward(const Tensor& ids) override {
    Tensor x = tokens(ids);
    const Tensor h = permute(reshape(qkv(norm1(x)), {2, 5, 3, 2, 3}), {2, 0, 3, 1, 4});
    const Tensor causal = attention(h[0], h[1], h[2], {.causal = true});
    const Tensor masked = attention(h[0], h[1], h[2], {.mask = reshape(ids != 0, {2, 1, 1, 5}), .scale = 0.3});
    x = x + reshape(transpose(causal + masked, 1, 2), x.shape());
    return flatten(head(x + gelu(up(norm2(x)))), 0, 1);
  }
};

struct UNet : nn::Module {
  nn::Conv2d down = register_module("down", nn::Conv2d(2, 4, 3, {.padding = 1}));
  nn::GroupNorm norm = register_module("norm", nn::GroupNorm(2, 4));
  nn::ConvTranspose2d up = register_module(
      "up", nn::ConvTranspose2d(4, 2, 3, {.stride = 2, .padding = 1, .output_padding = 1, .groups = 2}));
  nn::AdaptiveAvgPool2d pool = register_module("pool", nn::AdaptiveAvgPool2d({2, 3}));
  nn::Linear head = register_module("head", nn::Linear(12, 5));

  Tensor forward(const Tensor& x) override {
    Tensor y = max_pool2d(norm(down(x)), 2, {.stride = 2, .padding = 1, .dilation = 2, .ceil_mode = true});
    y = interpolate(up(log_sigmoid(y)), {7, 8}, Interpolation::bilinear) + x;
    y = interpolate(avg_pool2d(y, 3, {.stride = 2, .ceil_mode = true}), {5, 7});
    return head(flatten(pool(y), 1));
  }
};

struct RecurrentNet : nn::Module {
  nn::Conv1d conv = register_module("conv", nn::Conv1d(2, 3, 3, {.stride = 2, .padding = 2, .dilation = 2}));
  nn::LSTM lstm =
      register_module("lstm", nn::LSTM(3, 2, {.num_layers = 2, .batch_first = true, .bidirectional = true}));
  nn::GRU gru = register_module("gru", nn::GRU(4, 2, {.num_layers = 2}));
  nn::Module& plain = register_module("plain", nn::GRU(2, 5, {.bias = false}));

  Tensor forward(const Tensor& x) override {
    const Tensor steps = transpose(conv(x), 1, 2);
    const auto [both_ways, state] = lstm(steps, lstm(steps).state);
    const auto [y, last] = gru(transpose(both_ways, 0, 1), slice(state.h, 0, 0, 2) + slice(state.c, 0, 2));
    return plain(y + last[0])[-1];
  }
};

struct Scientific : nn::Module {
  nn::Linear layer = register_module("layer", nn::Linear(4, 4));

  Tensor forward(const Tensor& x) override {
    const Tensor a = layer(x);
    const Tensor gram = einsum("...ij,...kj", {a, a}) + eye(3, {}, x.device());
    const auto [eigenvalues, vectors] = linalg::eigh(gram);
    Tensors parts{eigenvalues, square(vectors), linalg::cholesky(gram), linalg::solve(slice(a, -1, 1), eigenvalues)};
    for (const Tensor& matrix : {a, transpose(a, 1, 2)}) {
      const auto [q, r] = linalg::qr(matrix);
      const auto [u, s, vh] = linalg::svd(matrix);
      for (const Tensor& part : {q, r, u, s, vh}) parts.push_back(square(part));
    }
    const auto [signs, logarithms] = linalg::slogdet(slice(a, -1, 0, 3));
    parts.insert(parts.end(), {stack({signs, logarithms}, 1), lgamma(a), cumprod(a, 1), sort(a, 1).values});
    Tensor y = zeros({}, {}, x.device());
    for (const Tensor& part : parts) y = y + sin(slice(cumsum(flatten(part, 1), 1), 1, -2));
    return y;
  }
};

std::unique_ptr<nn::Module> network(const std::string& name) {
  if (name == "unet") return std::make_unique<UNet>();
  if (name == "recurrent") return std::make_unique<RecurrentNet>();
  if (name == "scientific") return std::make_unique<Scientific>();
  if (name == "transformer") return std::make_unique<Transformer>();
  return std::make_unique<nn::Sequential>(
      nn::Conv2d(2, 4, {3, 2}, {.stride = {1, 2}, .padding = {2, 1}, .dilation = {2, 1}}),
      nn::BatchNorm2d(4, {.momentum = 0.3}), nn::SiLU(), nn::MaxPool2d(3, {.stride = 2, .padding = 1}),
      nn::Conv2d(4, 6, 2, {.padding = 1, .groups = 2, .bias = false}),
      nn::AvgPool2d({2, 3}, {.stride = Size2d(2, 1), .padding = {1, 0}}), nn::LayerNorm({3, 2}, {.eps = 1e-3}),
      nn::Flatten(), nn::Dropout(0), nn::Linear(36, 5), nn::BatchNorm1d(5, {.affine = false}));
}

StateDict fixture(const std::string& prefix) {
  StateDict result;
  for (const auto& [name, tensor] : io::load(MANTISSA_TESTS "/fixtures/models.safetensors")) {
    if (name.starts_with(prefix)) result.set(name.substr(prefix.size()), tensor);
  }
  return result;
}

}  // namespace

TEST_CASE("layers: networks with every layer match PyTorch's loss, gradients and statistics in fp64") {
  for (const Device device : test_devices()) {
    for (const std::string name : {"cnn", "transformer", "unet", "recurrent", "scientific"}) {
      INFO(name, " on ", device);
      const StateDict expected = fixture(name + ".");
      const auto model = network(name);
      model->to(DType::f64);
      model->to(device);
      model->load_state_dict(fixture(name + ".state."));
      const Tensor x = expected.at("x").to(device);
      const Tensor loss = cross_entropy((*model)(x), expected.at("labels").to(device));
      loss.backward();
      CHECK_CLOSE(values(loss), values(expected.at("loss")), 1e-12);
      CHECK_EQ(model->parameters().size(), fixture(name + ".grad.").size());
      for (const auto& [key, w] : model->named_parameters())
        CHECK_CLOSE(values(w.grad()), values(expected.at("grad." + key)), 1e-10, 1e-12);
      for (const auto& [key, b] : model->named_buffers())
        CHECK_CLOSE(values(b), values(expected.at("buffer." + key)), 1e-12, 1e-14);
      model->eval();
      CHECK_CLOSE(values((*model)(x)), values(expected.at("eval")), 1e-10, 1e-12);
    }
  }
}

TEST_CASE("layers: the composed ones learn in every mode, with the same bits eager and compiled") {
  const Warnings quiet;  // a U-Net has few FP8 products
  for (const std::string& mode : all_modes) {
    for (const Device device : test_devices(mode)) {
      for (const std::string name : {"unet", "recurrent", "scientific"}) {
        if (device.is_cuda() && (name == "scientific" || !mode.ends_with("16-true"))) continue;  // emulation is slow
        INFO(name, " in ", mode, " on ", device);
        const StateDict data = fixture(name + ".");
        const Tensor x = data.at("x").to(DType::f32).to(device), labels = data.at("labels").to(device);
        auto losses = [&](bool compiles) {
          const auto model = network(name);
          model->load_state_dict(fixture(name + ".state."));
          model->to(device);
          amp::Precision precision(mode,
                                   {.scaler = amp::GradScaler({.init_scale = 8, .enabled = mode.starts_with("fp16")})});
          precision.setup(*model);
          optim::Adam adam(model->parameters(), {.lr = name == "scientific" ? 1e-3 : 0.02});
          auto loss = [&](const Tensor& inputs) {
            return cross_entropy((*model)(inputs), labels, {.label_smoothing = 0.1});
          };
          const auto step = precision.compile(adam, loss);
          Values seen(4);
          for (double& each : seen) each = (compiles ? step(x) : precision.step(adam, [&] { return loss(x); })).loss();
          CHECK_EQ(adam.step_count(), 4);
          return seen;
        };
        const Values eager = losses(false);
        if (name != "scientific" || mode != "fp8-mixed") CHECK_LT(eager.back(), eager.front());
        CHECK_EQ(losses(true), eager);
      }
    }
  }
}

TEST_CASE("layers: a recurrent layer takes one sequence, and refuses shapes that do not fit") {
  const nn::LSTM lstm(3, 4, {.batch_first = true});
  const Tensor x = randn({2, 5, 3});
  const auto [output, state] = lstm(x[1]);
  CHECK_EQ(values(output), values(lstm(x).output[1]));
  CHECK_EQ(state.c.shape(), Shape{1, 4});
  CHECK_ERROR(lstm(ones({2, 5, 2})), "LSTM", "[N, T, 3]", "f32[2, 5, 2]");
  CHECK_ERROR(lstm(x, state), "LSTM", "state of [1, 2, 4]", "f32[1, 4]");
  CHECK_ERROR(nn::GRU(3, 0), "GRU", "positive");
  const amp::Autocast scope({.dtype = DType::bf16});
  CHECK_EQ(lstm(x).output.dtype(), DType::bf16);
  CHECK_EQ(lstm(x).state.c.dtype(), DType::f32);
}

TEST_CASE("layers: both networks learn in every mode, and norms stay in f32") {
  for (const std::string& mode : all_modes) {
    for (const Device device : test_devices(mode)) {
      for (const std::string name : {"cnn", "transformer"}) {
        INFO(name, " in ", mode, " on ", device);
        const Tensor x = fixture(name + ".").at("x").to(name == "cnn" ? DType::f32 : DType::i64).to(device);
        const Tensor labels = fixture(name + ".").at("labels").to(device);
        manual_seed(0);
        const auto model = network(name);
        model->to(device);
        amp::Precision precision(mode,
                                 {.scaler = amp::GradScaler({.init_scale = 64, .enabled = mode.starts_with("fp16")})});
        precision.setup(*model);
        optim::Adam adam(model->parameters(), {.lr = 0.03});
        Values losses;
        for (int i = 0; i < 12; ++i)
          losses.push_back(precision.step(adam, [&] { return cross_entropy((*model)(x), labels); }).loss());
        CHECK_LT(losses.back(), 0.7 * losses.front());
        const DType norm = model->state_dict().at(name == "cnn" ? "1.weight" : "norm2.weight").dtype();
        CHECK_EQ(norm, mode == "fp64" ? DType::f64 : DType::f32);
      }
    }
  }
}

TEST_CASE("layers: a norm's parameters do not widen 16-bit activations") {
  const Tensor x = randn({4, 3}, DType::bf16);
  CHECK_EQ(nn::BatchNorm(3)(x).dtype(), DType::f32);
  for (const amp::Level level : {amp::Level::O1, amp::Level::O2}) {
    const amp::Autocast autocast({.dtype = DType::bf16, .level = level});
    CHECK_EQ(nn::BatchNorm(3)(x).dtype(), DType::bf16);
    CHECK_EQ(nn::LayerNorm(3)(x).dtype(), level == amp::Level::O1 ? DType::f32 : DType::bf16);
    CHECK_EQ(rms_norm(x, ones({3}, DType::f64)).dtype(), DType::f64);
    CHECK_EQ(conv2d(ones({1, 2, 2}), ones({1, 1, 1, 1})).dtype(), DType::bf16);
    CHECK_EQ(attention(eye(2), eye(2), eye(2)).dtype(), DType::bf16);
  }
}

TEST_CASE("layers: a tied weight loads from either key, and not from two that differ") {
  Transformer model;
  StateDict state = Transformer().state_dict();
  const Tensor table = state.at("tokens.weight");
  state.set("head.weight", table + 1);
  CHECK_ERROR(model.load_state_dict(state), "tokens.weight", "head.weight", "tied");
  state.erase("tokens.weight");
  model.load_state_dict(state);
  CHECK_EQ(values(model.tokens.weight()), values(table + 1));
  state.erase("head.weight");
  CHECK_ERROR(model.load_state_dict(state), "missing", "tokens.weight");
}

TEST_CASE("batch norm: statistics move once for each batch of a step that applies, and never otherwise") {
  for (const Device device : test_devices()) {
    nn::Sequential model(nn::BatchNorm(2, {.momentum = 0.5}), nn::Linear(2, 2), nn::BatchNorm(2));
    model.to(device);
    const Tensor mean = model.at<nn::BatchNorm>(0).running_mean();
    const Tensor x = tensor({1, 2, 3, 6}, {2, 2}, {}, device);
    const Tensor spoiled = tensor({1, 2, INFINITY, 6}, {2, 2}, {}, device);
    amp::Precision precision("fp32");
    optim::SGD sgd(model.parameters(), {.lr = 0.1});

    const Values before = values(model.named_buffers());
    CHECK_FALSE(precision.step(sgd, [&] { return sum(model(spoiled)); }).applied());
    CHECK_FALSE(precision.step(sgd, [&] { return sum(sqrt(0 * model(x))); }).applied());
    CHECK_ERROR(precision.step(sgd, [&] { return model(x); }), "one value");
    precision.step(sgd, [&] { return model(x), std::nullopt; });
    CHECK_EQ(values(model.named_buffers()), before);
    model(spoiled);
    CHECK_EQ(values(mean), Values{0, 0});

    auto after = [&](const std::function<void()>& step) {
      mean.fill_(0);
      step();
      return values(mean);
    };
    auto loss = [&] { return sum(square(model(x) - x)); };
    optim::LBFGS lbfgs(model.parameters());
    CHECK_EQ(after([&] { precision.step(sgd, loss); }), Values{1, 2});
    CHECK_EQ(after([&] { precision.step(sgd, loss, {.micro_batches = {1, 1}}); }), Values{1.5, 3});
    CHECK_EQ(after([&] { precision.step(lbfgs, loss); }), Values{1, 2});
    CHECK_EQ(after([&] { precision.step(sgd, [&] { return sum(square(recompute(model, x))); }); }), Values{1, 2});
    CHECK_EQ(after([&] { sum(square(recompute(model, x))).backward(); }), Values{1, 2});
  }
}

TEST_CASE("attention: rows that are all masked, all very negative, or hold a NaN") {
  for (const Device device : test_devices()) {
    for (const DType dtype : {DType::f64, DType::f32, DType::f16}) {
      for (const bool create_graph : {false, true}) {
        auto matrix = [&](const Values& list) { return parameter(tensor(list, {std::ssize(list), 1}, dtype, device)); };
        const Tensor q = matrix({1, -200});
        const Tensor k = matrix({100, 100});
        const Tensor v = matrix({2, 4});
        const Tensor y = attention(q, k, v, {.mask = matrix({0, 1}) > 0});
        CHECK_EQ(values(y), Values{0, 3});
        CHECK_EQ(values(grad(sum(y[0]), {q, k, v}, {.create_graph = create_graph})), Values(6, 0));
        CHECK(same(values(attention(matrix({NAN, 0}), k, v)), {NAN, 3}));
      }
    }
  }
}

TEST_CASE("attention: memory on the CPU is linear in the length") {
  auto memory = [](int64_t length) {
    const Tensor x = parameter(randn({length, 4}));
    const auto before = detail::cpu::buffer_usage();
    sum(attention(x, x, x, {.causal = true})).backward();
    const auto after = detail::cpu::buffer_usage();
    return static_cast<double>(after.live + after.cached) - static_cast<double>(before.live + before.cached);
  };
  CHECK_LT(memory(2048), 2048 * 2048);  // a quarter of the weights in f32

  // A buffer that earlier tests left in the cache would hide the weights from that check, and nothing hides them from
  // the peak. The ballast raises what is in use to the peak so far, so that any more sets a new one.
  const Threads one(1);
  const MemoryStats start = memory_stats(Device::cpu());
  const detail::Array ballast({static_cast<int64_t>(start.peak - start.in_use)}, DType::u8, Device::cpu());
  const std::size_t peak = memory_stats(Device::cpu()).peak;
  memory(2048);
  CHECK_LT(memory_stats(Device::cpu()).peak - peak, 2048 * 2048);
}

TEST_CASE("pooling: NaN wins, the first of a tie gets the gradient, and padding is never chosen") {
  for (const Device device : test_devices()) {
    const Tensor x = parameter(tensor({1, 1, NAN, 2, -INFINITY, -INFINITY}, {1, 1, 6}, {}, device));
    const Tensor y = max_pool2d(x, {1, 2});
    CHECK(same(values(y), {1, NAN, -INFINITY}));
    CHECK_EQ(values(grad(sum(y), {x})), Values{1, 0, 1, 0, 1, 0});
    const Tensor low = parameter(full({1, 1, 1}, -INFINITY, {}, device));
    CHECK_EQ(values(grad(max_pool2d(low, 3, {.padding = 1}), {low})), Values{1});
    const Tensor wide = parameter(reshape(arange(400.0, {}, device), {1, 20, 20}));  // more taps than a byte counts
    CHECK_EQ(argmax(grad(max_pool2d(wide, 20), {wide})[0]).item(), 399);
  }
}

TEST_CASE("dropout: keeps the right share, differently each time, and the same on every device") {
  for (const Device device : test_devices()) {
    const Tensor x = ones({20'000}, {}, device);
    manual_seed(1);
    const Tensor first = dropout(x, 0.3);
    CHECK_CLOSE(values(mean(first == 0)), {0.3}, 0, 0.012);
    CHECK_CLOSE(values(mean(first == 0 && dropout(x, 0.3) == 0)), {0.09}, 0, 0.008);
    manual_seed(1);
    CHECK_EQ(values(first), values(dropout(x.to(Device::cpu()), 0.3)));
    CHECK_EQ(values(dropout(x, 1)), values(0 * x));
    nn::Dropout layer;
    layer.eval();
    CHECK_EQ(values(layer(x)), values(x));
    const Tensor none = zeros({100, 1}, {}, device);
    CHECK_CLOSE(values(mean(attention(none, none, eye(100, {}, device), {.dropout = 0.3}) == 0)), {0.3}, 0, 0.02);
  }
}

TEST_CASE("embedding: 4096 gradients of one row add up in f16") {
  for (const Device device : test_devices()) {
    const Tensor w = parameter(zeros({2, 1}, DType::f16, device));
    sum(embedding(ones({4096}, DType::i64, device), w)).backward();
    CHECK_EQ(values(w.grad()), Values{0, 4096});
  }
}
