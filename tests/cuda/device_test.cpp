// Tests of the CUDA back end that run on a real GPU and on the emulated one. The op table and most other tests run
// there too.
#include <thread>

#include "support/testing.h"

#define GPU_TEST(name) TEST_CASE("cuda: " name* doctest::skip(!cuda_available()))

namespace {
const Device gpu = Device::cuda();
}

TEST_CASE("cuda: with no GPU, the error says so, and the CPU works" * doctest::skip(cuda_available())) {
  CHECK_ERROR(ones({1}).to(gpu), "cuda:0", "no usable GPU");
  CHECK_EQ(sum(ones({3})).item(), 3);
}

GPU_TEST("transfers of any size and layout, and gradients across them") {
  for (const int64_t count : {0, 1, 77, 1'500'000}) {
    const Tensor x = arange(count);
    Tensors copies;
    for (int i = 0; i < 3; ++i) copies.push_back((x + i).to(gpu));  // more than the pinned ring holds
    for (int i = 0; i < 3; ++i) CHECK_EQ(sum(copies[i].to(Device::cpu()) != x + i).item(), 0);
  }
  const Tensor w = parameter(scattered(tensor({1, 2, 3, 4}, {2, 2})));
  sum(square(transpose(w, 0, 1).to(gpu))).backward();
  CHECK_EQ(w.grad().device(), Device::cpu());
  CHECK_EQ(values(w.grad()), Values{2, 4, 6, 8});
  CHECK_EQ(to_string(ones({1}, {}, gpu)), "tensor([1], f32[1], cuda:0)");
}

GPU_TEST("mixed devices and running out of memory are errors") {
  const Tensor x = ones({2}, {}, gpu);
  CHECK_ERROR(x + ones({2}), "add", "cpu", "cuda:0");
  CHECK_ERROR(matmul(ones({2}), x), "matmul", "cpu", "cuda:0");
  CHECK_ERROR(concat({x, ones({2})}), "concat", "cpu", "cuda:0");
  CHECK_ERROR(index_select(x, 0, arange(1)), "index_select", "different devices");
  CHECK_ERROR(zeros({int64_t{1} << 40}, {}, gpu), "out of memory on cuda:0", "4398046511104 bytes");
  CHECK_EQ(sum(x).item(), 2);
}

GPU_TEST("a seed gives the same random bits as on the CPU") {
  auto draw = [](Device device) {
    manual_seed(9);
    return values({rand({1001}, DType::f64, device), rand({33}, DType::bf16, device),
                   randint(-5, 1 << 30, {77}, DType::i64, device), rand({3}), randperm(3000, device),
                   multinomial(ones({2, 50}, {}, device), 9), multinomial(ones({50}, {}, device), 99, true)});
  };
  CHECK_EQ(draw(gpu), draw(Device::cpu()));
}

GPU_TEST("a bad index skips the update, and throws at the next read") {
  nn::Linear model(2, 3);
  model.to(gpu);
  optim::Adam adam(model.parameters());
  amp::Precision precision("fp16");
  auto loss = [&](double label) {
    return 0.01 * cross_entropy(model(ones({1, 2}, {}, gpu)), full({1}, label, DType::i64, gpu));
  };
  precision.step(adam, [&] { return loss(0); });
  auto state = [&] {
    return std::tuple(values(model.state_dict()), values(adam.state_dict()), values(precision.state_dict()));
  };
  const auto before = state();

  const amp::StepReport report = precision.step(adam, [&] { return loss(7); });
  CHECK_ERROR(report.loss(), "cross_entropy", "index 7", "size 3");
  CHECK_FALSE(report.applied());
  CHECK_ERROR((adam.step([&] { return loss(-1); }), synchronize(gpu)), "index -1");
  CHECK(state() == before);
  CHECK(precision.step(adam, [&] { return loss(2); }).applied());

  const Tensor x = ones({3}, {}, gpu);
  const Tensor three = full({1}, 3, DType::i64, gpu);
  CHECK_ERROR(values(gather(x, 0, three)), "gather", "index 3");
  CHECK_ERROR(values(scatter_add(x, 0, -three, x)), "scatter_add", "index -3");
  CHECK_ERROR(values(one_hot(three, 0)), "one_hot", "index 3");
}

GPU_TEST("a bad index skips the update even if another thread's read finds it first, and a scaler recovers") {
  const Tensor w = parameter(ones({3}, {}, gpu));
  optim::SGD sgd({w}, {.lr = 1});
  auto pick = [&](double index) { return sum(gather(w, 0, full({1}, index, DType::i64, gpu))); };
  const amp::StepReport report = amp::Precision("fp32").step(sgd, [&] {
    Tensor loss = pick(7) + sum(w);
    std::thread([&] { CHECK_ERROR(values(w), "index 7"); }).join();
    return loss;
  });
  CHECK_ERROR(report.applied(), "index 7");
  wrong_error([&] { synchronize(gpu); }, {});  // backward came upon the index again
  CHECK_EQ(values(w), Values{1, 1, 1});

  amp::GradScaler scaler;
  auto step = [&](double index) {
    sgd.zero_grad();
    scaler.scale(pick(index)).backward();
    scaler.step(sgd);
    scaler.update();
    synchronize(gpu);
  };
  CHECK_ERROR(step(7), "index 7");
  step(0);
  CHECK_EQ(values(w), Values{0, 1, 1});
}

GPU_TEST("a run that only skips ends in an error, even if nothing is ever read") {
  const Tensor w = parameter(ones({1}, {}, gpu));
  optim::SGD sgd({w});
  amp::Precision precision("fp16");
  auto run = [&](int steps) {
    for (int i = 0; i < steps; ++i) precision.step(sgd, [&] { return w * NAN; });
  };
  CHECK_ERROR(run(100'000), "100 steps", "forward pass");
  CHECK_EQ(values({w, precision.state_dict().at("scale")}), Values{1, 65536});
}

GPU_TEST("an optimizer and a scaler follow their model to the GPU and back") {
  auto train = [](Device away) {
    manual_seed(0);
    nn::Linear model(3, 2);
    optim::Adam adam(model.parameters(), {.lr = 0.1});
    amp::Precision precision("fp16-true");
    precision.setup(model);
    for (const Device device : {Device::cpu(), away, away, Device::cpu()}) {
      model.to(device);
      precision.step(adam, [&] { return 0.01 * mean(square(model(ones({3}, {}, device)))); });
    }
    return values(precision.export_weights(model));
  };
  CHECK_CLOSE(train(gpu), train(Device::cpu()), 1e-4);
}

GPU_TEST("sorting and reducing at sizes that take several passes") {
  manual_seed(0);
  const Tensor x = randint(0, 500, {3, 2500}, DType::f32);
  CHECK_EQ(values(topk(x.to(gpu), 2500).indices), values(topk(x, 2500).indices));
  const Tensor wide = randint(0, 9999, {2, 70'001}, DType::f32);
  for (const Tensor& y : {wide, reshape(slice(wide, 1, 1), {-1, 10})}) {
    for (const Axes& axes : {Axes{0}, Axes{1}, Axes{}}) {
      const Tensor there = y.to(gpu);
      CHECK_CLOSE(values({sum(there, axes), argmax(there, axes), min(there, axes)}),
                  values({sum(y, axes), argmax(y, axes), min(y, axes)}), 1e-7);
    }
  }
  const Tensor batch = randint(0, 9, {70'000, 1, 2}, DType::f32);
  CHECK_EQ(values(matmul(batch.to(gpu), transpose(batch, 1, 2).to(gpu))), values(sum(square(batch), 2)));
}
