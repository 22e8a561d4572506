// Planted faults, each of which must be traced to its op or parameter, and healthy runs, which must be left in peace.
#include "support/testing.h"

namespace {

using FindingKind = amp::Finding::Kind;

/// The places of the findings of one kind, with commas.
std::string found_at(const amp::NumericsReport& report, FindingKind kind) {
  std::string places;
  for (const amp::Finding& finding : report.findings()) {
    if (finding.kind == kind) places += (places.empty() ? "" : ", ") + finding.where;
  }
  return places;
}

bool mentions(const std::string& text, const std::string& part) { return text.find(part) != std::string::npos; }

struct Specimen {
  explicit Specimen(const std::string& mode, Device device = {}, const amp::PrecisionOptions& options = {})
      : precision(mode, options) {
    manual_seed(1);
    model = nn::Sequential(nn::Linear(8, 16), nn::Tanh(), nn::Linear(16, 16), nn::ReLU(), nn::Linear(16, 4));
    model.to(device);
    precision.setup(model);
    x = randn({32, 8}, {}, device);
    y = randint(0, 4, {32}, DType::i64, device);
  }
  Tensor loss() const { return cross_entropy(model(x), y); }
  amp::NumericsReport watched(const std::function<Tensor()>& closure, int steps = 3, int64_t every = 1) {
    optim::Adam adam(model.parameters(), {.lr = 1e-2});
    const amp::Watch watch(model, {every});
    for (int i = 0; i < steps; ++i) precision.step(adam, closure);
    return watch.report();
  }

  amp::Precision precision;
  nn::Sequential model;
  Tensor x, y;
};

/// Two branches with a large common part, whose difference is all that matters.
struct Cancelling : nn::Module {
  nn::Sequential body = register_module("body", nn::Sequential(nn::Linear(8, 32), nn::Tanh(), nn::Linear(32, 32),
                                                               nn::Tanh(), nn::Linear(32, 32), nn::Tanh()));
  nn::Linear left = register_module("left", nn::Linear(0.2 * randn({16, 32}), full({16}, 200)));
  Tensor right = register_parameter("right", 0.2 * randn({33, 16}));
  nn::Linear head = register_module("head", nn::Linear(16, 4));

  Tensor forward(const Tensor& x) override {
    const Tensor h = body(x);
    const Tensor a = left(h);
    const Tensor b = matmul(pad(h, {0, 1}, 1), concat({slice(right, 0, 0, 32), full({1, 16}, 200, {}, x.device())}));
    const Tensor difference = [&] {
      const amp::Scope scope("contrast");
      return a - b;
    }();
    return head(difference);
  }
};

}  // namespace

TEST_CASE("numerics: a forward overflow is traced to its op") {
  for (const Device device : test_devices()) {
    Specimen s("fp16", device);
    nn::init::constant_(s.model.at<nn::Linear>(2).weight(), 30000);
    const amp::NumericsReport report = s.watched([&] { return s.loss(); });
    REQUIRE(report.fault);
    CHECK_EQ(report.fault->site, "2/linear#1");
    CHECK_EQ(report.fault->step, 1);
    CHECK_EQ(report.fault->position, 3);
    CHECK_FALSE(report.fault->in_backward);
    CHECK(mentions(report.fault->made, "inf in f16[32, 16]"));
    CHECK(mentions(report.fault->inputs[1], "f32[16, 16] from 3e+04 to 3e+04"));
    CHECK(mentions(report.fault->cause, "65504"));
    CHECK_EQ(report.findings().at(0).kind, FindingKind::non_finite);
    CHECK_EQ(report.skipped_steps, 3);
  }
}

TEST_CASE("numerics: other faults name their op and their cause") {
  auto fault_of = [](const std::function<Tensor(const Tensor&)>& head, const std::string& mode = "fp32") {
    Specimen s(mode);
    return s.watched([&] { return mean(head(s.model(s.x))); }).fault.value_or(amp::Fault{"none"});
  };
  const amp::Fault root = fault_of(
      [](const Tensor& h) {
        const amp::Scope scope("distance");
        return sqrt(relu(h) * 0) + 1;
      },
      "fp16");
  CHECK_EQ(root.site, "distance/sqrt#1");
  CHECK(root.in_backward);
  CHECK_EQ(fault_of([](const Tensor& h) { return tanh(h) + 2 * log(h - 100); }).site, "log#1");
  CHECK(mentions(fault_of([](const Tensor& h) { return log(0 * h); }).cause, "pole"));
  CHECK(mentions(fault_of([](const Tensor& h) { return exp(h + 1000); }).cause, "overflows f32"));
  CHECK(mentions(fault_of([](const Tensor& h) { return h + full({4}, NAN); }).cause, "already held NaN"));
  CHECK_EQ(fault_of([](const Tensor& h) { return softmax(h + full({4}, -INFINITY), -1); }).site, "softmax#1");
  // The NaN that `where` discards is not the one to blame.
  CHECK_EQ(fault_of([](const Tensor& h) { return where(h > 100, sqrt(h.detach() - 100), 0.0) + exp(h + 1000); }).site,
           "exp#1");

  const amp::Watch watch;
  const NoGrad no_grad;
  const amp::Autocast autocast({});
  const Tensor product = matmul(full({2, 2}, 1e5), ones({2, 2}));
  CHECK(mentions(watch.report().fault.value().cause, "An input reaches 1e+05"));
}

TEST_CASE("numerics: masks and the scaler's routine overflows are no faults") {
  for (const char* mode : {"fp16", "fp16-true"}) {
    Specimen s(mode, {}, {.scaler = amp::GradScaler({.init_scale = 0x1p26})});
    const Tensor mask = tensor({0, 0, 0, -INFINITY});
    const amp::NumericsReport report = s.watched(
        [&] {
          const Tensor h = s.model(s.x);
          return mean(square(softmax(h + mask, -1) + softmax(where(mask == 0, h, -INFINITY), -1) +
                             softmax(h + log(mask == 0), -1)));
        },
        18);
    CHECK_GT(report.skipped_steps, 2);
    CHECK_LT(report.skipped_steps, 18);
    CHECK_MESSAGE(report.findings().empty(), to_string(report));
  }
  Specimen fixed("fp16", {}, {.scaler = amp::GradScaler({.init_scale = 0x1p26, .dynamic = false})});
  CHECK(mentions(fixed.watched([&] { return fixed.loss(); }).fault.value().remedy, "fixed"));
}

TEST_CASE("numerics: gradient underflow is traced to where it starts, and a scaler mends it") {
  for (const Device device : test_devices()) {
    Specimen bare("fp16", device, {.scaler = amp::GradScaler({.enabled = false})});
    CHECK(found_at(bare.watched([&] { return bare.loss() * 1e-6; }), FindingKind::underflow).starts_with("4/linear#1"));
    Specimen scaled("fp16", device);
    const amp::NumericsReport report = scaled.watched([&] { return scaled.loss() * 1e-6; });
    CHECK_EQ(found_at(report, FindingKind::underflow), "");
    const auto gradient = std::ranges::find_if(report.tensors, [](const auto& t) { return t.role == "gradient"; });
    CHECK_EQ(gradient->exponents.begin()->first - gradient->unscaled_exponents.begin()->first, 16);
  }
}

TEST_CASE("numerics: shares and histograms are of the values before rounding") {
  const amp::Watch watch;
  const Tensor product =
      tensor({0, 0x1p-14, 0x1p-6, 1, 300}, DType::f16) * tensor({1, 0x1p-14, 0x1p-14, 3, 300}, DType::f16);
  const amp::TensorSummary t = watch.report().tensors.at(0);
  CHECK_EQ(t.name + t.role + t.format, "mul#1resultf16");
  CHECK_CLOSE(Values{t.underflow, t.subnormal, t.saturated}, {0.25, 0.25, 0.25}, 0);
  CHECK_EQ(t.zeros, 1);
  CHECK(t.exponents == std::map<int, int64_t>{{-28, 1}, {-20, 1}, {1, 1}, {16, 1}});
}

TEST_CASE("numerics: calls, casts and saved bytes") {
  Specimen s("bf16");
  const amp::NumericsReport report = s.watched([&] { return s.loss(); }, 5, 2);
  CHECK_EQ(report.watched_steps, 3);
  REQUIRE_EQ(report.ops.size(), 6);
  CHECK_EQ(report.ops[0].name, "0/linear#1");
  CHECK_EQ(report.ops[0].calls.at("bf16"), 3);
  CHECK_EQ(report.ops[0].casts, 9);
  CHECK_EQ(report.ops[0].saved_bytes, 32 * 8 * 2);
  CHECK_EQ(report.ops[1].saved_bytes, 2 * 32 * 16 * 2);  // tanh keeps its input and its result
  CHECK_EQ(report.ops[4].saved_bytes, 0);                // relu has saved its input already
  CHECK_EQ(report.layers[5].name, "cross_entropy");
  CHECK_EQ(report.layers[5].calls.at("f32"), 3);
  Specimen fp8("fp8");
  CHECK_EQ(fp8.watched([&] { return fp8.loss(); }).ops[0].saved_bytes, 32 * 8);
}

TEST_CASE("numerics: lost updates and a cut graph are traced to their parameters") {
  for (const Device device : test_devices()) {
    Specimen s("fp32", device);
    nn::init::constant_(s.model.at<nn::Linear>(4).bias(), 1e6);
    const amp::NumericsReport report =
        s.watched([&] { return mean(s.model[4](s.model[2](s.model[0](s.x).detach()))); });
    CHECK_EQ(found_at(report, FindingKind::lost_updates), "4.bias");
    CHECK_EQ(report.parameters[5].update_lost.value(), 1);
    CHECK_EQ(found_at(report, FindingKind::no_gradient), "0.weight, 0.bias");
  }
  const Tensor w = parameter(ones({2000}, DType::bf16));
  auto lost = [&](const std::function<void()>& update) {
    const amp::Watch watch({w});
    w.zero_grad();
    sum(w).backward();
    const NoGrad no_grad;
    update();
    return watch.report().parameters.at(0).update_lost.value();
  };
  CHECK_EQ(lost([&] { w -= 1e-3 * w.grad(); }), 1);
  optim::SGD sgd({w}, {.lr = 1e-3});
  CHECK_LT(lost([&] { sgd.step(); }), 1e-3);

  for (const optim::Moments moments : {optim::Moments::f32, optim::Moments::bf16, optim::Moments::block8}) {
    const Tensor v = parameter(ones({2000}));
    optim::AdamW adam({v}, {.moments = moments});
    const amp::Watch watch({v});
    for (int step = 0; step < 3; ++step) {
      adam.zero_grad();
      sum(v).backward();
      adam.step();
    }
    const std::optional<double> share = watch.report().parameters.at(0).update_lost;
    CHECK_EQ(share.has_value(), moments != optim::Moments::block8);
    CHECK_LT(share.value_or(0), 1e-3);
  }
}

TEST_CASE("numerics: faults that start late, or between the watched steps") {
  int step = 0;
  Specimen fading("fp16", {}, {.scaler = amp::GradScaler({.enabled = false})});
  const amp::NumericsReport faded = fading.watched([&] { return fading.loss() * (++step > 3 ? 1e-7 : 1); }, 20);
  CHECK(mentions(faded.findings().at(0).text, "first seen in step 4"));

  step = 0;
  Specimen cut("fp32");
  auto late_cut = [&] {
    return mean(cut.model[4](++step > 2 ? cut.model[0](cut.x).detach() : cut.model[2](cut.model[0](cut.x))));
  };
  CHECK(mentions(cut.watched(late_cut, 30, 50).findings().at(0).text, "since step 2"));

  step = 0;
  Specimen rare("bf16");
  CHECK(mentions(rare.watched([&] { return rare.loss() * (++step == 5 ? NAN : 1); }, 9, 50).findings().at(0).text,
                 "not finite in 1 of 9"));
}

TEST_CASE("numerics: gradients of zero, a parameter that is never updated, and what only looks like trouble") {
  Specimen s("fp16");
  CHECK_EQ(found_at(s.watched([&] { return mean(s.model[4](s.model[2](round(s.model[0](s.x))))); }),
                    FindingKind::no_gradient),
           "0.weight, 0.bias");
  const Tensor sees = tensor({1, 1, 0, 0}, DType::boolean);
  auto masked = [&] { return mean(square(softmax(where(sees, s.model(s.x), -1e9), -1))); };
  amp::NumericsReport report = s.watched(masked);
  report.comparison = amp::compare(s.precision, s.model, masked);
  CHECK_EQ(found_at(report, FindingKind::saturation) + found_at(report, FindingKind::amplified_error), "");
  CHECK_EQ(s.watched([&] { return mean(softmax(where(sees && !sees, s.model(s.x), -1e9), -1)); }).fault.value().site,
           "where#1");

  nn::Sequential model(nn::Linear(8, 4), nn::BatchNorm(4), nn::Linear(4, 4));
  Tensors most = model.parameters();
  most.pop_back();
  optim::SGD sgd(most, {.lr = 0.1});
  std::optional<amp::Watch> watch;
  {
    const amp::Scope ends_first("setup");
    watch.emplace(model);
  }
  for (int i = 0; i < 3; ++i) amp::Precision("fp32").step(sgd, [&] { return cross_entropy(model(s.x), s.y); });
  where(s.x > 0, log(s.x), 0.0);
  CHECK_EQ(found_at(watch->report(), FindingKind::lost_updates), "2.bias");
  CHECK_FALSE(watch->report().fault);
}

TEST_CASE("numerics: an error that backward adds is traced to its op") {
  Specimen s("fp16", {}, {.scaler = amp::GradScaler({.enabled = false})});
  const amp::Comparison comparison = amp::compare(s.precision, s.model, [&] { return 1e-7 * s.loss(); });
  CHECK_EQ(comparison.ops.at(0).site, "cross_entropy#1");
  CHECK(comparison.ops[0].in_backward);
  CHECK(comparison.ops[0].amplifies);
}

TEST_CASE("numerics: in a loop by hand, sites count anew after each backward") {
  const Tensor w = parameter(ones({2, 2}));
  const amp::Autocast autocast({.keep_f32 = {"matmul#1"}});
  for (int i = 0; i < 2; ++i) {
    const Tensor first = matmul(w, w);
    CHECK_EQ(first.dtype(), DType::f32);
    CHECK_EQ(matmul(w, w).dtype(), DType::f16);
    sum(first).backward();
  }
}

TEST_CASE("numerics: a cancellation in bf16 is traced to its op, and the advice mends it") {
  for (const Device device : test_devices("bf16")) {
    manual_seed(2);
    Cancelling model;
    model.to(device);
    const Tensor x = randn({64, 8}, {}, device);
    auto loss = [&] { return mean(square(model(x))); };
    const amp::Precision bf16("bf16");
    amp::NumericsReport report{.comparison = amp::compare(bf16, model, loss)};
    CHECK_EQ(report.comparison->ops.at(0).site, "contrast/sub#1");
    CHECK_EQ(found_at(report, FindingKind::amplified_error), "contrast/sub#1");
    CHECK_GT(report.comparison->parameters.at(0).error, 0.1);
    CHECK_LT(report.comparison->parameters.at(0).cosine, 0.999);

    const amp::Advice advice = amp::advise(bf16, model, loss, 0.03);
    CHECK(advice.meets_tolerance);
    CHECK(to_string(advice).starts_with(R"({.keep_f32 = {"left", "matmul#1"}})"));
    CHECK_EQ(advice.products, 6);
    CHECK_EQ(advice.products_in_f32, 2);
    const amp::Comparison after = amp::compare(amp::Precision("bf16", {.keep_f32 = advice.keep_f32}), model, loss);
    CHECK_EQ(after.parameters.at(0).error, advice.error_after);
    CHECK_LE(advice.error_after, 0.03);
    CHECK_FALSE(amp::advise(bf16, model, loss, 1e-12).meets_tolerance);
    CHECK(amp::advise(bf16, model, loss, 10).keep_f32.empty());
  }
}

TEST_CASE("numerics: keep_f32 holds in steps, compiled and recomputed, and warns of a name that is never met") {
  Specimen s("bf16", {}, {.keep_f32 = {"2", "twice/matmul#2", "nowhere"}});
  optim::SGD sgd(s.model.parameters());
  std::vector<DType> seen;
  const Warnings warnings;
  s.precision.compile(sgd, [&] {
    const amp::Scope scope("twice");
    const Tensor h = s.model[2](s.model[0](s.x));
    const Tensor first = matmul(h, ones({16, 16}));
    const Tensor second = recompute([](const Tensor& t) { return tanh(matmul(t, ones({16, 16}))); }, first);
    seen = {h.dtype(), first.dtype(), second.dtype()};
    return mean(second);
  })();
  CHECK(seen == std::vector{DType::f32, DType::bf16, DType::f32});
  REQUIRE_EQ(warnings.seen.size(), 1);
  CHECK(mentions(warnings.seen[0], "\"nowhere\""));
}

TEST_CASE("numerics: no tool changes a bit of a run") {
  std::vector<std::string> modes = all_modes;
  modes.insert(modes.end(), {"mxfp4", "e5m4", "nvfp4", "fp8-block"});
  for (const std::string& mode : modes) {
    for (const Device device : test_devices(mode)) {
      INFO(mode, " on ", device);
      auto train = [&](bool is_watched, bool is_compiled) {
        manual_seed(3);
        nn::Sequential model(nn::Conv2d(1, 2, 3), nn::BatchNorm(2), nn::MaxPool2d(2), nn::Flatten(), nn::Dropout(0.2),
                             nn::Linear(8, 8), nn::LayerNorm(8));
        model.to(device);
        amp::Precision precision(mode, {.weight_update = amp::WeightUpdate::stochastic});
        precision.setup(model);
        optim::AdamW adam(model.parameters(), {.lr = 1e-2});
        const Tensor x = randn({4, 1, 6, 6}, {}, device);
        auto loss = [&] {
          const Tensor h = recompute([&](const Tensor& t) { return model(t); }, x);
          return mean(square(attention(h, h, h, {.causal = true}) - 1));
        };
        const auto step = precision.compile(adam, loss, {.clip_norm = 1});
        std::optional<amp::Watch> watch;
        if (is_watched) watch.emplace(model, amp::WatchOptions{2});
        for (int i = 0; i < 4; ++i) {
          is_compiled ? step() : precision.step(adam, loss, {.clip_norm = 1});
          if (is_watched && i == 1) CHECK_LT(amp::compare(precision, model, loss).parameters.back().error, 1);
        }
        if (is_watched) CHECK_EQ(watch->report().steps, 4);
        return values({tensor(values(model.state_dict()), DType::f64),
                       tensor(values(precision.state_dict()), DType::f64), rand({1})});
      };
      const Values plain = train(false, false);
      CHECK_CLOSE(train(true, false), plain, 0);
      CHECK_CLOSE(train(true, true), plain, 0);
    }
  }
}

TEST_CASE("numerics: a loop by hand is watched too") {
  Specimen s("fp32");
  optim::SGD sgd(s.model.parameters(), {.lr = 0.1});
  amp::GradScaler scaler({.init_scale = 0x1p20});
  const amp::Watch watch(s.model);
  CHECK_ERROR(amp::Watch(), "watched already");
  for (int i = 0; i < 8; ++i) {
    sgd.zero_grad();
    const amp::Autocast autocast({});
    scaler.scale(s.loss() * 8).backward();
    scaler.step(sgd);
    scaler.update();
  }
  const amp::NumericsReport report = watch.report();
  REQUIRE_EQ(report.timeline.size(), 8);
  CHECK_EQ(report.timeline[0].scale, 0x1p20);
  CHECK_EQ(report.timeline[0].skipped, 1);
  CHECK_CLOSE({report.timeline[0].loss}, {8 * std::log(4.0)}, 0.2);
  CHECK_EQ(report.ops.size(), 7);
  CHECK(report.findings().empty());
}

TEST_CASE("numerics: a report keeps names as text, and its size is bounded") {
  const Tensor w = parameter(ones({1}));
  optim::SGD sgd({w});
  amp::Precision precision("fp32");
  const std::string name = "<script>\"'&\\\n\xff\xc3\xa9";
  const amp::Watch watch(StateDict{{name, w}});
  int step = 0;
  auto sizes_after = [&](int steps) {
    for (; step < steps; ++step) {
      precision.step(sgd, [&] {
        Tensor loss = w;
        for (int i = 0; i < (step < 8 ? 300 : 1); ++i) {
          const amp::Scope scope(name + std::to_string(step * 300 + i));
          loss = -loss;
        }
        return loss;
      });
    }
    return watch.report();
  };
  const std::size_t early = to_json(sizes_after(64)).size();
  amp::NumericsReport report = sizes_after(600);
  report.title = name;
  CHECK_LE(report.timeline.size(), 512);
  CHECK_LE(report.underflow.steps.size(), 64);
  CHECK_LT(to_json(report).size(), early * 1.1);
  const std::string page = to_html(report);
  CHECK_LT(page.size(), 400000);
  for (const char* part : {"<script", "\xff", "http", "nan", "NaN'"})
    CHECK_MESSAGE(!mentions(page.substr(page.find("</style>")), part), part);
  CHECK(mentions(page, "<h1>&#60;script&#62;&#34;&#39;&#38;\\\xef\xbf\xbd\xef\xbf\xbd\xc3\xa9</h1>"));
  CHECK(to_json(report).starts_with("{\"title\": \"<script>\\\"'&\\\\\xef\xbf\xbd"));
  CHECK(mentions(amp::to_html({}), "No op has run"));
}

TEST_CASE("numerics: bad input") {
  Specimen s("bf16");
  auto loss = [&] { return s.loss(); };
  CHECK_ERROR(amp::Watch(s.model, {0}), "every", "0");
  CHECK_ERROR(amp::Scope(""), "Scope", "empty");
  CHECK_ERROR(amp::compare(amp::Precision("bf16-true"), s.model, loss), "compare", "setup");
  CHECK_ERROR(amp::compare(s.precision, s.model, [&] { return s.model(s.x); }), "one value", "[32, 4]");
  CHECK_ERROR(amp::advise(s.precision, s.model, loss, 0), "tolerance");
  CHECK_EQ(s.model.parameters()[0].dtype(), DType::f32);
  CHECK_FALSE(s.model.parameters()[0].grad().defined());
}

TEST_CASE("numerics: JSON is one line, with null for what is missing or not finite") {
  amp::NumericsReport report;
  report.title = "a,\n\"b\"";
  report.timeline = {{.step = 3, .loss = NAN, .scale = 0.5, .skipped = 1}, {.step = 4, .loss = INFINITY}};
  report.ops = {{.name = "linear", .calls = {{"f16", 2}}}, {.name = "relu"}};
  const std::string json = to_json(report);
  CHECK_EQ(json.find('\n'), json.size() - 1);
  CHECK(json.starts_with("{\"title\": \"a,\xef\xbf\xbd\\\"b\\\"\", \"findings\": ["));
  for (const char* part :
       {R"("fault": null, "ops": [{"name": "linear", "calls": {"f16": 2}, "casts": 0, "saved_bytes": 0}, )",
        R"({"name": "relu", "calls": {}, )", R"("layers": [], )",
        R"([{"step": 3, "loss": null, "scale": 0.5, "skipped": 1}, {"step": 4, "loss": null, )"}) {
    CHECK_MESSAGE(mentions(json, part), json);
  }
}
