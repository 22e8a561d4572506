#include "support/testing.h"
#include "tensor/backend.h"

namespace {

/// Pads the last axis to a multiple of 16, and multiplies each 16 by the signs and Hadamard's matrix.
Tensor hadamard_of(const Tensor& rows) {
  Values entries;
  for (unsigned i = 0; i < 16; ++i) {
    for (unsigned j = 0; j < 16; ++j)
      entries.push_back((("+++-+------+-+--"[i] == '-') != (__builtin_popcount(i & j) % 2 == 1)) ? -0.25 : 0.25);
  }
  const Tensor padded = pad(rows, {0, (16 - rows.size(1) % 16) % 16});
  return reshape(matmul(reshape(padded, {-1, 16}), tensor(entries, {16, 16})), padded.shape());
}

/// a b' under a recipe, from `quantize` and ordinary ops, and so with derivatives of any order.
Tensor product_by_hand(Tensor a, Tensor b, const amp::Quantization& of_a, const amp::Quantization& of_b,
                       amp::Transform transform) {
  if (transform == amp::Transform::hadamard) a = hadamard_of(a), b = hadamard_of(b);
  return linear(quantize(a, of_a.format, of_a.rounding), quantize(b, of_b.format, of_b.rounding));
}

amp::Recipe to_nearest(const std::string& name) {
  amp::Recipe recipe = amp::Recipe::named(name);
  recipe.input_gradient.gradient.rounding = recipe.weight_gradient.gradient.rounding = Rounding::nearest;
  return recipe;
}

std::vector<amp::Recipe> some_recipes() {
  using amp::Transform;
  const Format e3m2{3, 2, Specials::none, true, BlockScale::round_up, BlockShape::run, 24, {5, 2}, true};
  Format far = Format::nvfp4();  // its codes times their scales would overflow in a sum
  far.scale = {7, 0};
  return {amp::Recipe::of({{far}, {far}, {far}}),
          to_nearest("fp8-block"),
          to_nearest("nvfp4"),
          {{{Format::integer(8)}, {Format::integer(4, BlockShape::tensor)}, Transform::hadamard},
           {{e3m2}, {}, Transform::hadamard},
           {{}, {Format::mxfp4(), Rounding::toward_zero}}},
          {{{e3m2}, {Format::mxfp8()}}, {{{5, 2}}, {Format::nvfp4()}}, {{Format::mxfp4()}, {Format::mxfp4()}}}};
}

/// Small whole numbers times a power of two for each row, whose transform has no rounding error.
Tensor exact_values(int64_t rows, int64_t columns) {
  return randint(-99, 100, {rows, columns}, DType::f32) * pow(2.0, randint(-9, -3, {rows, 1}, DType::f32));
}

void check_near(const Tensor& got, const Tensor& expected, Device device) {
  const double tolerance = device.is_cuda() ? 2e-3 : 1e-5;  // FP8's tensor cores sum in fewer bits than f32 has
  CHECK_CLOSE(values(got), values(expected), 0, tolerance * max(abs(expected)).item());
}

}  // namespace

TEST_CASE("recipes: each operand of each product is rounded as the recipe says, to second order") {
  manual_seed(0);
  for (const amp::Recipe& recipe : some_recipes()) {
    for (const Shape& sizes : {Shape{133, 140, 130}, Shape{1, 37, 10}, Shape{32, 16, 1}}) {
      const Tensor x = parameter(exact_values(sizes[0], sizes[1])), w = parameter(exact_values(sizes[2], sizes[1]));
      const Tensor g = parameter(exact_values(sizes[0], sizes[2])), bias = randn({sizes[2]});
      auto t = [](const Tensor& matrix) { return transpose(matrix, 0, 1); };
      const auto& [input, weight, transform] = recipe.forward;
      const auto& to_x = recipe.input_gradient;
      const auto& to_w = recipe.weight_gradient;
      const Tensors expected{product_by_hand(x, w, input, weight, transform) + bias,
                             product_by_hand(g, t(w), to_x.gradient, to_x.weight, to_x.transform),
                             product_by_hand(t(g), t(x), to_w.gradient, to_w.input, to_w.transform)};
      const Tensors curvature = grad(sum(square(expected[1])) + sum(square(expected[2])), {x, w, g});

      for (const Device device : test_devices()) {
        const amp::Precision precision("fp32", {.recipe = recipe});
        const auto context = precision.forward_context();
        INFO(amp::autocast_state(), " for ", sizes, " on ", device);
        const Tensors leaves{parameter(x.to(device)), parameter(w.to(device)), parameter(g.to(device))};
        const Tensor y = linear(leaves[0], leaves[1], bias.to(device));
        check_near(y, expected[0], device);
        for (const bool create_graph : {false, true}) {
          const Tensors got =
              grad(y, {leaves[0], leaves[1]}, {.seed = leaves[2], .retain_graph = true, .create_graph = create_graph});
          for (int i = 0; i < 2; ++i) check_near(got[i], expected[1 + i], device);
          if (!create_graph) continue;
          const Tensors second = grad(sum(square(got[0])) + sum(square(got[1])), leaves);
          for (int i = 0; i < 3; ++i) check_near(second[i], curvature[i], device);
        }
      }
    }
  }
}

TEST_CASE("recipes: the modes return bf16, take an empty batch, and skip a step that is not finite") {
  CHECK_EQ(amp::Precision("transformer-engine").name(), "fp8-mixed");
  for (const char* mode : {"fp8-block", "nvfp4"}) {
    for (const Device device : test_devices("bf16")) {
      INFO(mode, " on ", device);
      nn::Linear layer(20, 3);
      layer.to(device);
      amp::Precision precision(mode);
      precision.setup(layer);
      optim::SGD sgd(layer.parameters(), {.lr = 1});
      const Values before = values(layer.parameters());
      const Tensor x = randn({5, 20}, {}, device);
      for (const double bad : {INFINITY, NAN}) {
        const Tensor spoiler = where(arange(5, {}, device) == 2, bad, 1.0);
        CHECK_FALSE(precision.step(sgd, [&] { return sum(tanh(layer(x * unsqueeze(spoiler, 1)))); }).applied());
      }
      CHECK_FALSE(precision.step(sgd, [&] { return sum(sqrt(layer(x) * 0)); }).applied());  // only in backward
      CHECK(precision.step(sgd, [&] { return sum(layer(slice(x, 0, 0, 0))); }).applied());
      CHECK_EQ(values(layer.parameters()), before);

      const auto context = precision.forward_context();
      CHECK_EQ(layer(x).dtype(), DType::bf16);
      CHECK_EQ(amp::autocast_state().options().dtype, DType::bf16);
      const Profile profile;
      layer(x).to_vector<float>();
      const bool is_native = detail::backend(device).has(detail::Feature::fp8_blocks) && std::string(mode) != "nvfp4";
      CHECK_NE(to_string(profile).find(is_native ? "f8e4m3 5 x 20 x 3" : "bf16 5 x 20 x 3"), std::string::npos);
    }
  }
}

TEST_CASE("recipes: apply to the layers that are named, and say so if a name matches nothing") {
  nn::Sequential model(nn::Linear(4, 4), nn::Linear(4, 4), nn::Linear(4, 2));
  std::vector<int64_t> seen;
  amp::Recipe recipe;
  recipe.forward.weight.function = [&](const Tensor& weight, int64_t axis) {
    CHECK_EQ(axis, 1);
    for (int64_t i = 0; i < 3; ++i) {
      if (values(weight) == values(model.at<nn::Linear>(i).weight())) seen.push_back(i);
    }
    return weight.fill_(0);  // which must not reach the model
  };
  optim::SGD sgd(model.parameters(), {.lr = 0});
  auto rounded_in = [&](const std::vector<std::string>& layers, const std::vector<std::string>& except) {
    seen.clear();
    recipe.layers = layers;
    recipe.except = except;
    amp::Precision("bf16", {.recipe = recipe}).step(sgd, [&] { return sum(model(ones({2, 4}))); });
    return seen;
  };
  const Warnings warnings;
  CHECK_EQ(rounded_in({}, {}), std::vector<int64_t>{0, 1, 2});
  CHECK_EQ(rounded_in({}, {"0", "2"}), std::vector<int64_t>{1});
  CHECK_EQ(rounded_in({"1", "2"}, {"1"}), std::vector<int64_t>{2});
  CHECK(warnings.seen.empty());
  CHECK(rounded_in({"nowhere"}, {}).empty());
  REQUIRE_EQ(warnings.seen.size(), 2);
  CHECK_NE(warnings.seen[0].find("\"nowhere\""), std::string::npos);
  CHECK_NE(warnings.seen[1].find("no product"), std::string::npos);
}

TEST_CASE("recipes: a function of one's own compiles, cannot hide an overflow, and must keep the shape") {
  const amp::Quantization clamped{.function = [](const Tensor& x, int64_t) { return clamp(round(x * 8), -7, 7) / 8; }};
  amp::Recipe recipe = amp::Recipe::of({clamped, clamped, clamped});
  recipe.weight_gradient.transform = amp::Transform::hadamard;
  for (const Device device : test_devices()) {
    auto train = [&](bool is_compiled) {
      manual_seed(0);
      nn::Sequential model{nn::Linear(5, 7), nn::Tanh(), nn::Linear(7, 2)};
      model.to(device);
      amp::Precision precision("fp32", {.recipe = recipe});
      optim::SGD sgd(model.parameters(), {.lr = 0.1});
      auto loss = [&](const Tensor& x) { return sum(square(model(x))); };
      const auto compiled = precision.compile(sgd, loss);
      for (int i = 0; i < 4; ++i) {
        const Tensor x = randn({9, 5}, {}, device) * (i == 2 ? INFINITY : 1);
        CHECK_EQ((is_compiled ? compiled(x) : precision.step(sgd, [&] { return loss(x); })).applied(), i != 2);
      }
      CHECK_EQ(compiled.recordings(), is_compiled ? 1 : 0);
      return values(model.parameters());
    };
    CHECK_CLOSE(train(true), train(false), 0);
  }

  recipe.forward.input.function = [](const Tensor& x, int64_t) { return flatten(x); };
  const auto context = amp::Precision("fp32", {.recipe = recipe}).forward_context();
  CHECK_ERROR(linear(ones({2, 3}), ones({4, 3})), "Recipe", "f32[2, 3]", "f32[6]");
}

TEST_CASE("recipes: a healthy run has no findings, and compare sees the same dropout with stochastic rounding") {
  manual_seed(0);
  nn::Sequential model{nn::Linear(16, 32), nn::Dropout(0.5), nn::Linear(32, 4)};
  const Tensor x = randn({64, 16}), labels = randint(0, 4, {64});
  auto loss = [&] { return cross_entropy(model(x), labels); };
  const amp::Quantization fine{{8, 15}, Rounding::stochastic};
  const amp::Precision precision("fp32", {.recipe = amp::Recipe::of({fine, fine, fine})});
  CHECK_LT(amp::compare(precision, model, loss).parameters.front().error, 1e-3);

  optim::AdamW adam(model.parameters());
  amp::Precision nvfp4("nvfp4");
  const amp::Watch watch(model);
  for (int i = 0; i < 10; ++i) nvfp4.step(adam, loss);
  CHECK(watch.report().findings().empty());
}

TEST_CASE("recipes: bad ones are refused when the Precision is made") {
  const amp::Recipe nvfp4 = amp::Recipe::named("nvfp4");
  CHECK_ERROR(amp::Recipe::named("bf16"), "\"bf16\"", "nvfp4");
  for (const char* mode : {"fp64", "tf32", "fp8", "nvfp4", "e5m2"})
    CHECK_ERROR(amp::Precision(mode, {.recipe = nvfp4}), "on top of", mode);
  CHECK_ERROR(amp::Precision("fp32", {.simulate = {{{4, 3}}}, .recipe = nvfp4}), "both");
  CHECK_ERROR(amp::Precision("nvfp4", {.scaler = amp::GradScaler()}), "takes no scaler");
  auto changed = [&](const std::function<void(amp::Recipe&)>& change) {
    amp::Recipe recipe = nvfp4;
    change(recipe);
    return amp::Precision("bf16", {.recipe = recipe});
  };
  CHECK_ERROR(changed([](auto& r) { r.weight_gradient.input.format.block_size = 0; }), "block size", "is 0");
  CHECK_ERROR(changed([](auto& r) { r.input_gradient.weight.format.scale = {1, 0}; }), "cannot hold a scale");
  CHECK_ERROR(changed([](auto& r) { r.except = {""}; }), "Recipe", "empty");
  CHECK_ERROR(changed([](auto& r) { r.all_products = true, r.forward.transform = amp::Transform::hadamard; }),
              "all_products");
}
