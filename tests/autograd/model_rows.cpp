// Rows for the ops of model_ops.h.
#include "op_table.h"
#include "tensor/shape_rules.h"

namespace {

/// The pixels that the window at place `i` covers in one channel, with `outside` for the padding.
Values window_at(const Reference& x, Index i, Size2d size, const Conv2dOptions& o, double outside) {
  const int64_t top = i[-2] * o.stride.height - o.padding.height;
  const int64_t left = i[-1] * o.stride.width - o.padding.width;
  Values pixels;
  for (int64_t tap = 0; tap < size.height * size.width; ++tap) {
    i[-2] = top + tap / size.width * o.dilation.height;
    i[-1] = left + tap % size.width * o.dilation.width;
    pixels.push_back(i[-2] < 0 || i[-2] >= x.shape[-2] || i[-1] < 0 || i[-1] >= x.shape[-1] ? outside : x(i));
  }
  return pixels;
}

Shape places(Shape shape, Size2d size, const Conv2dOptions& o) {
  shape[-2] = (shape[-2] + 2 * o.padding.height - o.dilation.height * (size.height - 1) - 1) / o.stride.height + 1;
  shape[-1] = (shape[-1] + 2 * o.padding.width - o.dilation.width * (size.width - 1) - 1) / o.stride.width + 1;
  return shape;
}

/// A pixel of x [.., C, H, W] gives its value, times the weight [C, out / groups, KH, KW], to a window of the result.
Reference transposed_convolution(const References& x, const ConvTranspose2dOptions& o) {
  const Shape &in = x[0].shape, &w = x[1].shape;
  auto length = [&](int axis, int64_t Size2d::*of) {
    return (in[axis] - 1) * o.stride.*of - 2 * o.padding.*of + o.dilation.*of * (w[axis] - 1) + o.output_padding.*of +
           1;
  };
  const Shape shape =
      with(with(with(in, -3, w[1] * o.groups), -2, length(-2, &Size2d::height)), -1, length(-1, &Size2d::width));
  return tabulate(shape, [&](const Index& i) {
    long double sum = x.size() > 2 ? x[2].data[i[-3]] : 0;
    for (int64_t tap = 0; tap < w[2] * w[3]; ++tap) {
      const int64_t down = i[-2] + o.padding.height - tap / w[3] * o.dilation.height;
      const int64_t across = i[-1] + o.padding.width - tap % w[3] * o.dilation.width;
      const int64_t row = down / o.stride.height, column = across / o.stride.width, group = w[0] / o.groups;
      if (down < 0 || across < 0 || down % o.stride.height != 0 || across % o.stride.width != 0 || row >= in[-2] ||
          column >= in[-1])
        continue;
      for (int64_t c = i[-3] / w[1] * group; c < (i[-3] / w[1] + 1) * group; ++c)
        sum += static_cast<long double>(x[0](with(with(with(i, -3, c), -2, row), -1, column))) *
               x[1]({c, i[-3] % w[1], tap / w[3], tap % w[3]});
    }
    return static_cast<double>(sum);
  });
}

OpRow conv_row(const std::string& what, const Conv2dOptions& o, std::vector<Inputs> cases,
               std::vector<BadCall> bad = {}) {
  auto reference = [o](const References& x) {
    const Shape& w = x[1].shape;
    return tabulate(with(places(x[0].shape, {w[2], w[3]}, o), -3, w[0]), [&](const Index& i) {
      long double sum = x.size() > 2 ? x[2].data[i[-3]] : 0;
      const double* weight = x[1].data.data() + i[-3] * w[1] * w[2] * w[3];
      for (int64_t c = 0; c < w[1]; ++c) {
        const Index channel = with(i, -3, i[-3] / (w[0] / o.groups) * w[1] + c);
        for (const double pixel : window_at(x[0], channel, {w[2], w[3]}, o, 0))
          sum += static_cast<long double>(pixel) * *weight++;
      }
      return static_cast<double>(sum);
    });
  };
  return {"conv2d " + what, OP(conv2d(x[0], x[1], if_given(x, 2), o)), reference, std::move(cases), Gives::floating,
          std::move(bad)};
}

/// Normalises each value by those that differ from it only along `axes`. A parameter is read at `place(index)`.
Reference normalized(const References& x, const Axes& axes, bool centres, double eps,
                     const std::function<Index(Index)>& place) {
  const Reference means = reduced(x[0], axes, true, [&](const Values& v) { return centres ? average(v) : 0; });
  const Reference squares = tabulate(x[0].shape, [&](const Index& i) { return std::pow(x[0](i) - means(i), 2); });
  const Reference variances = reduced(squares, axes, true, average);
  return tabulate(x[0].shape, [&](const Index& i) {
    return (x[0](i) - means(i)) / std::sqrt(variances(i) + eps) * (x.size() > 1 ? x[1](place(i)) : 1) +
           (x.size() > 2 ? x[2](place(i)) : 0);
  });
}

Axes last_axes(const References& x) { return x.size() > 1 && x[1].shape.size() == 2 ? Axes{-2, -1} : Axes{-1}; }

Axes all_but_channels(const Reference& x) {
  Axes axes{0};
  for (int64_t axis = 2; axis < std::ssize(x.shape); ++axis) axes.push_back(axis);
  return axes;
}

void add_image_rows(std::vector<OpRow>& table) {
  const Tensor image = ones({1, 2, 3, 3});
  table.push_back(conv_row("plain", {},
                           {{in({2, 1, 3, 3}), in({2, 1, 2, 2}), in({2})},
                            {in({2, 3, 2}), in({1, 2, 3, 1})},
                            {in({0, 2, 3, 3}), in({2, 2, 2, 2}), in({2})},
                            {in({1, 2, 3, 3}), in({0, 2, 2, 2})},
                            {in({1, 1, 2, 37}), in({3, 1, 1, 3})},
                            {in({5, 3, 18, 20}), in({7, 3, 2, 2}), in({7})}},
                           {BAD(conv2d(image, ones({4, 3, 1, 1})), "3 channels", "f32[1, 2, 3, 3]"),
                            BAD(conv2d(image, ones({4, 2, 4, 1})), "4 x 1", "does not fit"),
                            BAD(conv2d(image, ones({4, 2, 1})), "[out, in / groups, height, width]"),
                            BAD(conv2d(ones({3, 3}), ones({1, 1, 1, 1})), "[N, C, H, W]"),
                            BAD(conv2d(image, ones({4, 2, 1, 1}), ones({2})), "bias of [4]"),
                            BAD(conv2d(image, ones({3, 1, 1, 1}), {}, {.groups = 2}), "3 filters", "2 groups"),
                            BAD(conv2d(image, ones({4, 2, 1, 1}), {}, {.stride = {1, 0}}), "stride", "is 0"),
                            BAD(conv2d(image, ones({4, 2, 1, 1}), {}, {.padding = -1}), "padding", "is -1")}));
  table.push_back(conv_row("with padding", {.padding = {1, 2}},
                           {{in({2, 1, 2, 2}), in({2, 1, 3, 3}), in({2})}, {in({2, 2, 45, 40}), in({3, 2, 3, 2})}}));
  table.push_back(conv_row("with everything", {.stride = {2, 3}, .padding = {2, 1}, .dilation = {1, 2}, .groups = 2},
                           {{in({1, 2, 3, 4}), in({2, 1, 2, 2}), in({2})},
                            {in({3, 4, 5, 7}), in({6, 2, 3, 2})},
                            {in({2, 2, 81, 99}), in({4, 1, 2, 2}), in({4})}}));
  table.push_back(conv_row("with many filters", {.stride = {2, 1}, .padding = 1},
                           {{in({1, 1, 2, 2}), in({16, 1, 2, 1})}, {in({2, 5, 9, 10}), in({19, 5, 3, 2}), in({19})}}));
  table.push_back(
      conv_row("depthwise", {.stride = {1, 2}, .padding = 1, .groups = 16},
               {{in({1, 16, 1, 1}), in({16, 1, 1, 2})}, {in({2, 16, 9, 10}), in({16, 1, 3, 3}), in({16})}}));

  const auto of_rows =
      conv_row("", {.stride = {1, 2}, .padding = {0, 1}, .dilation = {1, 2}, .groups = 2}, {}).reference;
  table.push_back({"conv1d",
                   OP(conv1d(x[0], x[1], if_given(x, 2), {.stride = 2, .padding = 1, .dilation = 2, .groups = 2})),
                   [of_rows](References x) {
                     for (const int i : {0, 1}) x[i].shape = detail::with_axis(x[i].shape, x[i].shape.size() - 1, 1);
                     const Reference y = of_rows(x);
                     return Reference{detail::without_axis(y.shape, y.shape.size() - 2), y.data};
                   },
                   {{in({2, 2, 5}), in({2, 1, 2}), in({2})},
                    {in({4, 3}), in({2, 2, 3})},
                    {in({0, 2, 3}), in({2, 1, 1})},
                    {in({3, 4, 301}), in({6, 2, 3}), in({6})}},
                   Gives::floating,
                   {BAD(conv1d(ones({2, 3}), ones({1, 3, 1})), "3 channels", "f32[2, 3]"),
                    BAD(conv1d(ones({2, 3}), ones({1, 2, 4})), "spans 4", "f32[2, 3]"),
                    BAD(conv1d(image, ones({1, 2, 1})), "[N, C, L]"),
                    BAD(conv1d(ones({2, 3}), ones({1, 2})), "[out, in / groups, length]")}});
  auto add_transposed = [&](const std::string& what, const ConvTranspose2dOptions& o, std::vector<Inputs> cases) {
    table.push_back(
        {"conv_transpose2d " + what,
         OP(conv_transpose2d(x[0], x[1], if_given(x, 2), o)),
         IS(transposed_convolution(x, o)),
         std::move(cases),
         Gives::floating,
         {BAD(conv_transpose2d(image, ones({3, 1, 1, 1})), "3 channels", "f32[1, 2, 3, 3]"),
          BAD(conv_transpose2d(image, ones({2, 4, 1, 1}), ones({2})), "bias of [4]"),
          BAD(conv_transpose2d(image, ones({2, 1, 1, 1}), {}, {.output_padding = 1}), "output padding", "is 1"),
          BAD(conv_transpose2d(image, ones({2, 1, 1, 1}), {}, {.padding = 2}), "leaves nothing")}});
  };
  add_transposed("doubling", {.stride = 2, .padding = 1, .output_padding = 1},
                 {{in({1, 2, 2, 2}), in({2, 1, 3, 3}), in({1})},
                  {in({2, 1, 3}), in({2, 2, 2, 3})},
                  {in({0, 2, 2, 2}), in({2, 1, 3, 3}), in({1})},
                  {in({2, 17, 7, 9}), in({17, 5, 3, 3}), in({5})}});
  add_transposed("with everything",
                 {.stride = {1, 3}, .padding = {1, 0}, .output_padding = {1, 2}, .dilation = {2, 1}, .groups = 2},
                 {{in({1, 2, 2, 2}), in({2, 1, 2, 2}), in({2})}, {in({2, 4, 11, 9}), in({4, 3, 2, 2}), in({6})}});

  for (const bool is_max : {true, false}) {
    auto add = [&](const std::string& what, Size2d size, const PoolOptions& options) {
      const auto pool = is_max ? max_pool2d : avg_pool2d;
      const Conv2dOptions o{options.stride.value_or(size), options.padding, options.dilation};
      auto pooled = [=](const Reference& x) {
        Shape shape = places(x.shape, size, o);
        for (const auto& [axis, of] : {std::pair(-2, &Size2d::height), std::pair(-1, &Size2d::width)}) {
          const int64_t next = shape[axis] * o.stride.*of - o.padding.*of;  // where one more window would start
          const int64_t reached = next - o.stride.*of + o.dilation.*of * (size.*of - 1) + 1;
          if (options.ceil_mode && next < x.shape[axis] && reached < x.shape[axis] + o.padding.*of) ++shape[axis];
        }
        const Reference padded{
            with(with(x.shape, -2, x.shape[-2] + 2 * o.padding.height), -1, x.shape[-1] + 2 * o.padding.width), {}};
        const Reference counted = tabulate(padded.shape, [](const Index&) { return 1; });
        return tabulate(shape, [&](const Index& i) {
          const Values pixels = window_at(x, i, size, o, is_max ? -INFINITY : 0);
          return is_max ? std::ranges::max(pixels)
                        : total(pixels) / total(window_at(counted, i, size, {o.stride, 0, o.dilation}, 0));
        });
      };
      table.push_back({(is_max ? "max_pool2d " : "avg_pool2d ") + what,
                       OP(pool(x[0], size, options)),
                       IS(pooled(x[0])),
                       each({{1, 2, 4, 5}, {2, 3, 3}, {0, 2, 3, 3}, {3, 7, 5, 4}, {5, 7, 30, 33}}),
                       Gives::floating,
                       {BAD(pool(image, 4, {}), "4 x 4", "does not fit"), BAD(pool(image, 2, {.padding = 2}), "half"),
                        BAD(pool(image, 0, {}), "window", "is 0"), BAD(pool(ones({3, 3}), 1, {}), "[N, C, H, W]")}});
    };
    add("plain", 2, {});
    add("overlapping", {3, 2}, {.stride = Size2d(2, 1), .padding = 1});
    add("rounding up", {2, 3}, {.stride = 2, .padding = {0, 1}, .ceil_mode = true});
    add("dilated", 2, {.stride = Size2d(3, 1), .padding = {1, 0}, .dilation = {2, 2}, .ceil_mode = true});
  }
}

void add_norm_rows(std::vector<OpRow>& table) {
  auto same_place = [](const Index& i) { return i; };
  table.push_back(
      {"layer_norm",
       OP(layer_norm(x[0], if_given(x, 1), if_given(x, 2), {.eps = 0.01})),
       IS(normalized(x, last_axes(x), true, 0.01, same_place)),
       {{in({2, 5}), in({5}), in({5})},
        {in({4})},
        {in({2, 2, 3}), in({2, 3})},
        {in({0, 3}), in({3}), in({3})},
        {in({2, 0}), in({0})},
        {in({35, 16}), in({16}), in({16})},
        {in({301, 130}), in({130}), in({130})}},
       Gives::floating,
       {BAD(layer_norm(ones({2, 3}), ones({2})), "weight f32[2]", "f32[2, 3]"),
        BAD(layer_norm(ones({2, 3}), ones({3}), ones({1})), "bias f32[1]"), BAD(layer_norm(ones({})), "an axis"),
        BAD(layer_norm(ones({3}), {}, {}, {.eps = -1}), "eps", "-1")}});
  table.push_back({"rms_norm",
                   OP(rms_norm(x[0], if_given(x, 1), {.eps = 0.01})),
                   IS(normalized(x, last_axes(x), false, 0.01, same_place)),
                   {{in({2, 5}), in({5})},
                    {in({4})},
                    {in({2, 2, 3}), in({2, 3})},
                    {in({0, 3}), in({3})},
                    {in({301, 130}), in({130})}},
                   Gives::floating,
                   {BAD(rms_norm(ones({2, 3}), ones({1, 2, 3})), "weight f32[1, 2, 3]")}});
  const Tensor three = ones({3});
  table.push_back({"batch_norm in training",
                   OP(batch_norm(x[0], {}, {}, if_given(x, 1), if_given(x, 2), {.training = true, .eps = 0.01})),
                   IS(normalized(x, all_but_channels(x[0]), true, 0.01, [](const Index& i) { return Index{i[1]}; })),
                   {{in({2, 2, 3}), in({2}), in({2})},
                    {in({5, 3})},
                    {in({0, 2, 3}), in({2}), in({2})},
                    {in({1, 2, 4, 4}), in({2})},
                    {in({21, 7, 15, 17}), in({7}), in({7})}},
                   Gives::floating,
                   {BAD(batch_norm(ones({2, 2}), three, three), "2 channels", "running mean", "f32[3]"),
                    BAD(batch_norm(ones({2, 3}), {}, {}), "running statistics"),
                    BAD(batch_norm(three, three, three), "[N, C, ...]"),
                    BAD(batch_norm(ones({1, 3}), three, three, {}, {}, {.training = true}), "more than one value"),
                    BAD(batch_norm(ones({2, 3}), three, three, {}, {}, {.momentum = 2}), "momentum", "is 2")}});
  table.push_back(
      {"batch_norm in evaluation",
       OP(batch_norm(x[0], x[1], x[2], x[3], x[4])),
       AT(x[0].shape, (x[0](i) - x[1]({i[1]})) / std::sqrt(x[2]({i[1]}) + 1e-5) * x[3]({i[1]}) + x[4]({i[1]})),
       {{in({2, 2, 3}), in({2}), in({2}), in({2}), in({2})},
        {in({300, 130}), in({130}), in({130}), in({130}), in({130})}},
       Gives::floating,
       {},
       0.5});
}

void add_sequence_rows(std::vector<OpRow>& table) {
  table.push_back(
      {"embedding",
       OP(embedding(x[1], x[0])),
       AT(detail::with_axis(x[1].shape, x[1].shape.size(), x[0].shape[1]),
          x[0]({static_cast<int64_t>(x[1](detail::leading(i, i.size() - 1))), i[-1]})),
       {{in({3, 2}), in({2, 3}, 3)},
        {in({3, 2}), in({}, 3)},
        {in({3, 2}), in({0, 2}, 3)},
        {in({50, 130}), in({20, 15}, 50)}},
       Gives::same,
       {BAD(embedding(full({1}, 3, DType::i64), ones({3, 2})), "index 3", "size 3"),
        BAD(embedding(ones({1}), ones({3, 2})), "integers"), BAD(embedding(arange(1), ones({3})), "[count, width]"),
        BAD(embedding(arange(1), ones({3, 2}), {.padding_idx = 3}), "index 3")}});
  table.push_back({"dropout",
                   OP(seeded([&] { return dropout(x[0], 0.25); })),
                   [](const References& x) {
                     const Reference kept = reference_of(seeded([&] { return dropout(ones(x[0].shape), 0.25); }) != 0);
                     return tabulate(x[0].shape, [&](const Index& i) { return x[0](i) * kept(i) / 0.75; });
                   },
                   each({{2, 7}, {}, {0, 2}, {70, 515}}),
                   Gives::real,
                   {BAD(dropout(ones({1}), 1.5), "from 0 to 1", "1.5")}});
}

}  // namespace

void add_model_rows(std::vector<OpRow>& table) {
  add_image_rows(table);
  add_norm_rows(table);
  add_sequence_rows(table);
}
