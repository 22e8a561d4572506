#include "io/scratch.h"
#include "support/testing.h"

TEST_CASE("simulation: each product of a layer rounds its operands, in blocks along its own sum") {
  manual_seed(0);
  const amp::Simulation formats{{Format::mxfp4()}, {Format::mxfp8()}, {{5, 2}, Rounding::toward_zero}};
  for (const Device device : test_devices()) {
    const Tensor x = parameter(randn({35, 40}, {}, device));
    const Tensor w = parameter(randn({33, 40}, {}, device));
    const Tensor g = randn({35, 33}, {}, device);
    const Tensor y = [&] {
      const auto context = amp::Precision("fp32", {.simulate = formats}).forward_context();
      return linear(x, w);
    }();
    y.backward(g);
    auto as = [](const Tensor& t, const amp::Quantization& q, int64_t axis) {
      return quantize(t, q.format, q.rounding, axis);
    };
    CHECK_CLOSE(values(y), values(linear(as(x, formats.activations, 1), as(w, formats.weights, 1))), 0, 1e-5);
    CHECK_CLOSE(values(x.grad()), values(matmul(as(g, formats.gradients, 1), as(w, formats.weights, 0))), 0, 1e-5);
    CHECK_CLOSE(values(w.grad()),
                values(matmul(transpose(as(g, formats.gradients, 0), 0, 1), as(x, formats.activations, 0))), 0, 1e-5);
  }
}

TEST_CASE("simulation: covers the other products too") {
  const Format format{4, 2};
  using Product = std::function<Tensor(const Tensor&, const Tensor&)>;
  for (const Product& product : std::initializer_list<Product>{matmul, [](auto&a, auto&b) { return conv2d(a, b); },
                                                               [](auto&a, auto&b) { return attention(a, b, b); }}) {
    const Tensor a = parameter(randn({2, 2, 3, 3}));
    const Tensor b = parameter(randn({2, 2, 3, 3}));
    const Tensor expected = product(quantize(a, format), quantize(b, format));
    const Tensor g = randn(expected.shape());
    const Tensors slopes = grad(expected, {a, b}, {.seed = quantize(g, format)});
    const auto context = amp::Precision("E4M2").forward_context();
    const Tensor y = product(a, b);
    CHECK_CLOSE(values(y), values(expected), 0);
    CHECK_CLOSE(values(grad(y, {a, b}, {.seed = g})), values(slopes), 0);
  }
}

TEST_CASE("simulation: trains, and replays and resumes to the bit") {
  for (const char* mode : {"mxfp8", "mxfp8-round-up", "mxfp4", "e5m2", "e8m3", "fp8-block", "nvfp4"}) {
    INFO(mode);
    auto train = [&](bool is_compiled) {
      manual_seed(0);
      nn::Sequential model(nn::Linear(6, 40), nn::ReLU(), nn::Linear(40, 3));
      amp::Precision precision(mode);
      optim::Adam adam(model.parameters(), {.lr = 0.02});
      const Tensor x = randn({48, 6});
      auto loss = [&] { return cross_entropy(model(x), argmax(slice(x, 1, 0, 3), 1)); };
      const auto step = precision.compile(adam, loss);
      const Scratch scratch;
      double last = 0;
      for (int i = 0; i < 30; ++i) {
        if (is_compiled && i == 15) {
          io::save_checkpoint(scratch.file, {{"model", model}, {"adam", adam}, {"precision", precision}});
          step();
          io::load_checkpoint(scratch.file, {{"model", model}, {"adam", adam}, {"precision", precision}});
        }
        last = (is_compiled ? step() : precision.step(adam, loss)).loss();
      }
      CHECK_LT(last, 0.3);
      CHECK_EQ(precision.state_dict().contains("scale"), std::string(mode) == "e5m2");
      return values(model.state_dict());
    };
    CHECK_CLOSE(train(true), train(false), 0);
  }
  CHECK_ERROR(amp::Precision("e9m3"), "0 to 8");
  CHECK_ERROR(amp::Precision("e4m3x"), "unknown mode", "mxfp8");
  CHECK_ERROR(amp::Precision("bf16", {.simulate = {.weights = {{4, 3}}}}), "simulate", "fp32", "bf16");
}
