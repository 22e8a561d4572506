// Attention. The tape keeps no weights: backward makes them again from q and k, and the same dropout from a saved key.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "../../tensor/generator.h"
#include "../../tensor/kernels.h"
#include "../../tensor/philox.h"
#include "../observer.h"
#include "../policy/quantizer.h"
#include "common.h"
#include "creation.h"
#include "model_ops.h"
#include "ops.h"

namespace mantissa {

using namespace detail;

namespace {

using Triple = std::array<Array, 3>;  // for q, k and v

/// An array's axes, from the longest stride to the shortest. Those that are broadcast come first.
std::array<std::size_t, Shape::max_rank> axes_by_stride(const Array& x, std::size_t count) {
  std::array<std::size_t, Shape::max_rank> order{};
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.begin() + static_cast<std::ptrdiff_t>(count), [&](std::size_t a, std::size_t b) {
    auto stride = [&](std::size_t axis) { return x.strides()[axis] == 0 ? INT64_MAX : x.strides()[axis]; };
    return stride(a) != stride(b) ? stride(a) > stride(b) : a < b;
  });
  return order;
}

/// A new array whose axes lie in memory in the order of `model`'s, but for the last. Heads that are a view of
/// [B, T, H D] then give results and gradients that are views of it too.
Array laid_out_like(const Array& model, const Shape& shape, DType dtype) {
  const auto order = axes_by_stride(model, shape.size() - 1);
  Shape strides = shape;
  std::int64_t step = 1;
  for (std::size_t i = shape.size(); i-- > 0; step *= shape[order[i]]) strides[order[i]] = step;
  return Array(shape, dtype, model.device()).view(shape, strides);
}

/// Some neighbouring columns of a storage that is seen as a matrix.
struct Columns {
  std::int64_t first, count, pitch;

  auto operator<=>(const Columns&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm
};

/// The columns whose every element the view holds once, with its last axis along memory, if it is such a view.
std::optional<Columns> as_columns(const Array& x) {
  const std::int64_t size = static_cast<std::int64_t>(x.storage()->bytes) / size_of(x.dtype());
  const auto order = axes_by_stride(x, x.rank() - 1);
  Columns columns{x.offset(), 0, size};
  std::int64_t step = 1;  // of the next axis, if it leaves no gap
  for (std::size_t i = x.rank(); i-- > 0; step *= x.shape()[order[i]]) {
    const std::int64_t stride = x.strides()[order[i]];
    if (x.shape()[order[i]] == 1 || stride == step) continue;
    if (columns.count > 0 || i + 1 == x.rank() || stride < step) return {};
    columns.count = step;  // the one gap, where the other columns lie
    columns.pitch = step = stride;
  }
  if (columns.count == 0) return Columns{x.offset(), step, size};
  return step == size ? std::optional(columns) : std::nullopt;
}

/// Whether the three divide one storage among them, as do the parts of a packed projection [B, T, 3, H, D].
bool divide_one_storage(const Triple& views) {
  std::array<Columns, 3> parts{};
  for (std::size_t i = 0; i < 3; ++i) {
    if (views[i].storage() != views[0].storage() || views[i].numel() == 0) return false;
    const std::optional<Columns> columns = as_columns(views[i]);
    if (!columns) return false;
    parts[i] = *columns;
  }
  std::ranges::sort(parts);
  std::int64_t next = 0;
  for (const Columns& part : parts) {
    if (part.first != next || part.pitch != parts[0].pitch) return false;
    next += part.count;
  }
  return next == parts[0].pitch;
}

/// The heads of queries that share a head of keys all add to its gradient, one after another. If that leaves too few
/// tasks to fill a device, the sum is cut into so many parts. Only the shapes decide, so that the bits stay the same.
std::int64_t parts_of_group(const Array& k, std::int64_t group) {
  const bool is_cuda = k.device().is_cuda();
  const std::int64_t tasks = kind::Attention::heads_of(k) * (is_cuda ? ceil_div<std::int64_t>(k.shape()[-2], 64) : 1);
  std::int64_t parts = 1;
  while (parts < group && (group % parts != 0 || parts * tasks < (is_cuda ? 256 : 32))) ++parts;
  return parts;
}

/// A tensor of keys or values with `times` copies of each head in a row, and the reverse: each run's sum.
Tensor repeat_heads(const Tensor& x, std::int64_t times) {
  if (times == 1) return x;
  const Tensor heads = reshape(x, {kind::Attention::heads_of(array_of(x)), 1, x.size(-2), x.size(-1)});
  const Tensor repeated = expand(heads, with_size(heads.shape(), 1, times));
  return reshape(repeated, with_size(x.shape(), x.shape().size() - 3, x.size(-3) * times));
}
Tensor sum_heads(const Tensor& x, std::int64_t times, DType dtype) {
  if (times == 1) return x;
  const Shape runs{kind::Attention::heads_of(array_of(x)) / times, times, x.size(-2), x.size(-1)};
  const Tensor sums = sum_to(reshape(x, runs), with_size(runs, 1, 1), dtype);
  return reshape(sums, with_size(x.shape(), x.shape().size() - 3, x.size(-3) / times));
}

struct Attend {
  /// What the entry saves. The last two are there only for a GPU's fused kernels.
  enum Saved { q, k, v, mask, generator, y, statistics };

  kind::Attention op;
  std::int64_t group;  // so many heads of queries share one of keys

  void run(Operands out, Operands in) const {
    if ((in[op.grad] ? in[op.grad] : out[op.y])->numel() > 0 && in[op.v]->numel() > 0)
      return launch({"attention", op, compute_type(in[op.q]->dtype()), out, in});
    for (const Array* result : out) {
      if (result) fill(*result, 0);
    }
  }

  void operator()(Backward& b) const { is_grad_enabled() || b.needs(mask) ? composed(b) : fused(b); }

  void fused(Backward& b) const {
    auto saved = [&](Saved which) { return if_defined(b.saved_array(which)); };
    const Triple inputs{*saved(q), *saved(k), *saved(v)};
    // The result belongs to the caller, who may have written to it since forward did. Then it is made again.
    Array result = b.saved_array(y);
    if (result.defined() && (result.storage()->version > 1 || result.storage()->is_exposed)) {
      result = Array(result.shape(), result.dtype(), result.device());
      run({&result}, {saved(q), saved(k), saved(v), saved(mask), saved(generator)});
    }

    const std::int64_t parts = parts_of_group(inputs[k], group);
    Triple gradients = new_gradients(b, inputs, parts);
    run({&gradients[q], &gradients[k], &gradients[v]}, {saved(q), saved(k), saved(v), saved(mask), saved(generator),
                                                        &array_of(b.grad()), if_defined(result), saved(statistics)});
    for (const Saved i : {q, k, v}) {
      if (!b.needs(i)) continue;
      Tensor gradient = wrap(std::move(gradients[i]));
      b.give(i, i == q || parts == 1 ? std::move(gradient) : sum_heads(gradient, parts, b.dtype(i)));
    }
  }

  /// Room for dq, dk and dv. Those of a packed projection lie in one buffer, just as q, k and v do, where the tape
  /// finds the projection's gradient complete. An observer measures whole buffers, and so gets three.
  static Triple new_gradients(const Backward& b, const Triple& inputs, std::int64_t parts) {
    auto dtype = [&](Saved i) { return b.needs(i) ? b.dtype(i) : b.grad().dtype(); };
    Triple gradients;
    if (parts == 1 && dtype(k) == dtype(q) && dtype(v) == dtype(q) && !observing() && divide_one_storage(inputs)) {
      const Array whole({inputs[q].numel() + inputs[k].numel() + inputs[v].numel()}, dtype(q), inputs[q].device());
      for (const Saved i : {q, k, v}) gradients[i] = inputs[i].rebased(whole.storage(), dtype(q));
      return gradients;
    }
    for (const Saved i : {q, k, v}) {
      const Array& x = inputs[i];
      gradients[i] = i == q || parts == 1 ? laid_out_like(x, x.shape(), dtype(i))
                                          : Array(with_size(x.shape(), x.rank() - 3, x.shape()[-3] * parts),
                                                  compute_type(dtype(i)), x.device());
    }
    return gradients;
  }

  void composed(Backward& b) const {
    const DType wide = compute_type(b.grad().dtype());
    const Tensor queries = b.saved(q).to(wide);
    const Tensor keys = repeat_heads(b.saved(k).to(wide), group);
    const Tensor values = repeat_heads(b.saved(v).to(wide), group);
    const Tensor g = b.grad().to(wide);
    auto swapped = [](const Tensor& x) { return transpose(x, -2, -1); };

    Tensor scores = matmul(queries, swapped(keys)) * op.scale;
    Tensor sees = ones({scores.size(-2), scores.size(-1)}, DType::boolean, g.device());
    if (op.causal) sees = tril(sees, op.shift);
    if (const Tensor given = b.saved(mask); given.defined()) {
      const bool is_added = is_floating(given.dtype());
      sees = sees && (is_added ? given != -INFINITY : given);
      if (is_added) scores = scores + given;
    }
    const Tensor unseen = where(sum(sees, -1, true) > 0, full({}, -INFINITY, wide, g.device()), 0.0);
    const Tensor p = where(sees, softmax(where(sees, scores, unseen), -1), 0.0);
    Tensor gains = ones({}, wide, g.device());
    if (op.dropout > 0) {
      const Array state = detail::clone(b.saved_array(generator));
      const Array kept = draw_from(state, RandomOp::keep, p.shape(), DType::boolean, op.dropout, 0);
      gains = wrap(kept).to(wide) * survivor_gain(op.dropout);
    }

    const Tensor dp = matmul(g, swapped(values)) * gains;
    const Tensor of_scores = p * (dp - sum(p * dp, -1, true));
    b.give(mask, of_scores);
    const Tensor ds = of_scores * op.scale;
    if (b.needs(q)) b.give(q, matmul(ds, keys));
    if (b.needs(k)) b.give(k, sum_heads(matmul(swapped(ds), queries), group, wide));
    if (b.needs(v)) b.give(v, sum_heads(matmul(swapped(p * gains), g), group, wide));
  }
};

/// How many heads of q share one of k and v. The heads are axis -3.
std::int64_t group_of(const Triple& given) {
  auto heads = [&](std::size_t i) { return given[i].rank() > 2 ? given[i].shape()[-3] : 1; };
  const std::int64_t shared = std::max(heads(1), heads(2));
  const bool keys_agree = heads(1) == heads(2) || std::min(heads(1), heads(2)) == 1;
  return keys_agree && shared > 0 && heads(0) > shared && heads(0) % shared == 0 ? heads(0) / shared : 1;
}

/// What `kind::Attention` calls the shift.
std::int64_t causal_shift(const AttentionOptions& options, std::int64_t queries, std::int64_t keys) {
  static constinit thread_local bool has_warned = false;
  if (options.causal && !options.align && queries > 0 && queries < keys && !std::exchange(has_warned, true)) {
    warn(text("attention: with ", queries, " causal queries and ", keys, " keys, no query sees the last ",
              keys - queries,
              ". If the first keys come from a cache, pass {.align = Align::end}; or else Align::start"));
  }
  return options.causal && options.align == Align::end ? keys - queries : 0;
}

}  // namespace

Tensor attention(Tensor q, Tensor k, Tensor v, const AttentionOptions& options) {
  const char* name = op::attention.name;
  const Triple given{array_of(q, name), array_of(k, name), array_of(v, name)};
  auto refuse = [&](const auto&... why) {
    fail(name, "got q ", given[0], ", k ", given[1], " and v ", given[2], ": ", why...);
  };
  const std::int64_t group = group_of(given);
  Shape heads;
  for (const Array& x : given) {
    if (x.rank() < 2) refuse("each needs at least two axes");
    if (!is_floating(x.dtype())) refuse("each must be floating");
    Shape own = leading(x.shape(), x.rank() - 2);
    if (group > 1 && x.rank() > 2) own[x.rank() - 3] = q.size(-3);
    if (!broadcast_with(heads, own))
      refuse("the leading axes do not broadcast, nor do k and v have one number of heads (axis -3) that divides q's");
  }
  if (q.size(-1) != k.size(-1)) refuse("the last sizes of q and k differ");
  if (k.size(-2) != v.size(-2)) refuse("k and v have different lengths");
  auto for_each_head = [&](std::int64_t rows, std::int64_t columns) {
    return with_axis(with_axis(heads, heads.size(), rows), heads.size() + 1, columns);
  };

  const Shape pairs = for_each_head(q.size(-2), k.size(-2));
  Tensor mask = options.mask;
  const bool adds_mask = mask.defined() && is_floating(mask.dtype());
  if (mask.defined()) {
    if (!adds_mask && mask.dtype() != DType::boolean) {
      fail(name,
           "the mask must be boolean, true where a query sees a key, or floating, to be added to the scores, but ",
           "is ", array_of(mask));
    }
    if (!broadcasts_to(mask.shape(), pairs)) fail(name, "the mask ", array_of(mask), " does not broadcast to ", pairs);
    require_same_device(name, given[0], array_of(mask));
  }
  require_probability(name, "dropout", options.dropout);
  const double scale = options.scale.value_or(1 / std::sqrt(std::max<double>(static_cast<double>(q.size(-1)), 1)));
  if (!std::isfinite(scale)) fail(name, "the scale must be finite, but is ", scale);

  const OpScope scope(op::attention, {&q, &k, &v}, Inputs::same);
  if (adds_mask) mask = cast(mask, compute_type(scope.dtype()));  // the dtype of the scores
  if (mask.defined()) mask = expand(mask, pairs);
  for (Tensor* x : {&q, &k, &v}) {
    *x = simulated(scope, *x, x == &v ? -2 : -1);
    Shape whole = for_each_head(x->size(-2), x->size(-1));
    if (group > 1 && x != &q) whole[heads.size() - 1] /= group;
    if (whole != x->shape()) *x = expand(*x, whole);
  }
  // Two random words are the state of a generator of its own.
  const Tensor key = options.dropout > 0 ? randint(0, std::int64_t{1} << 53, {2}, DType::i64, q.device()) : Tensor();
  const std::int64_t shift = causal_shift(options, q.size(-2), k.size(-2));
  const Attend attend{{scale, options.dropout, options.causal, scope.products(), shift}, group};
  Tensor y = wrap(laid_out_like(array_of(q), for_each_head(q.size(-2), v.size(-1)), scope.dtype()));
  Tensor statistics;
  if (is_grad_enabled() && (q.requires_grad() || k.requires_grad() || v.requires_grad()) && q.device().is_cuda() &&
      kind::Attention::suits_tensor_cores(array_of(q), array_of(v))) {
    statistics = wrap(Array(for_each_head(q.size(-2), 2), DType::f32, q.device()));
  }
  attend.run({&array_of(y), array_if(statistics)},
             {&array_of(q), &array_of(k), &array_of(v), array_if(mask), array_if(key)});
  if (Entry* entry = put_on_tape(y, name, {&q, &k, &v, &mask})) {
    entry->saved.reserve(Attend::statistics + 1);
    for (const Tensor& value : {q, k, v, mask, key, statistics.defined() ? y : Tensor(), statistics})
      entry->save(value);
    entry->saved[Attend::y].may_change = true;
    entry->backward = attend;
  }
  return simulating_gradient(scope, y, -1);
}

}  // namespace mantissa
