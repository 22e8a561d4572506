// Ops that copy values to new places.
#include <algorithm>

#include "../../tensor/kernels.h"
#include "../../tensor/program/recorder.h"
#include "../slices.h"
#include "common.h"
#include "creation.h"
#include "model_ops.h"
#include "ops.h"

namespace mantissa {

using namespace detail;
using std::int64_t;

namespace {

Tensor add_at(const char* name, const Tensor& table, std::size_t axis, const Tensor& index, const Tensor& items);

/// The kernel needs a contiguous table. For a few entries of a transposed one, it is cheaper to transpose the entries.
Array gathered(const char* name, const Array& table, std::size_t axis, const Array& index) {
  const bool saves_a_copy = !table.is_contiguous() && index.numel() < table.numel();
  const std::optional<Shape> order = saves_a_copy ? contiguous_order(table) : std::nullopt;
  if (!order) return detail::gather(name, table, axis, index);
  Shape back = *order;
  for (int64_t i = 0; i < std::ssize(back); ++i) back[(*order)[i]] = i;
  return contiguous(detail::gather(name, table.permuted(*order), back[axis], index.permuted(*order)).permuted(back));
}

// `pick` and `add_at` are each other's backward. The index is i64, and has the table's size on every other axis.

Tensor pick(const char* name, const Tensor& table, std::size_t axis, const Tensor& index) {
  Tensor items = wrap(gathered(name, array_of(table), axis, array_of(index)));
  if (Entry* entry = put_on_tape(items, name, {&table, &index})) {
    entry->save(index);
    entry->backward = [axis](Backward& b) {
      if (!is_grad_enabled()) return b.give_gathered(0, b.grad(), axis, b.saved_array(0));
      const Tensor nothing = expand(zeros({}, b.dtype(0), b.grad().device()), b.shape(0));
      b.give(0, add_at("scatter_add", nothing, axis, b.saved(0), b.grad()));
    };
  }
  return items;
}

Tensor add_at(const char* name, const Tensor& table, std::size_t axis, const Tensor& index, const Tensor& items) {
  Tensor sums = wrap(detail::scatter_add(name, array_of(table), axis, array_of(index), array_of(items)));
  if (Entry* entry = put_on_tape(sums, name, {&table, &index, &items})) {
    if (entry->wants(2)) entry->save(index);
    entry->backward = [axis](Backward& b) {
      b.give(0, b.grad());
      if (b.needs(2)) b.give(2, pick("gather", b.grad(), axis, b.saved(0)));
    };
  }
  return sums;
}

/// A list as an index of `shape` that is the same for every position on the other axes.
Array repeated_index(const Array& list, const Shape& shape, std::size_t axis) {
  Shape strides = shape;
  for (std::size_t i = 0; i < strides.size(); ++i) strides[i] = i == axis ? list.strides()[0] : 0;
  return list.view(shape, strides);
}

/// `pick` with such an index.
Tensor pick_listed(const char* name, const Tensor& table, std::size_t axis, const Array& indices) {
  const Array list = indices.reshaped({indices.numel()});
  const Shape shape = with_size(table.shape(), axis, list.numel());
  checked_numel(name, shape);
  return pick(name, table, axis, wrap(repeated_index(list, shape, axis)));
}

/// The corner of `x` that an index of `shape` reaches, which is all of `except`.
Tensor corner(const char* op, Tensor x, const Shape& shape, std::optional<std::size_t> except) {
  const Array whole = array_of(x);
  if (shape.size() != whole.rank()) fail(op, "an index of shape ", shape, " needs as many axes as ", whole);
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (i == except || shape[i] == whole.shape()[i]) continue;
    if (shape[i] > whole.shape()[i])
      fail(op, "an index of shape ", shape, " is larger than ", whole, " along axis ", i);
    x = slice(x, static_cast<int64_t>(i), 0, shape[i]);
  }
  return x;
}

std::vector<Tensor*> pointers(const char* op, std::vector<Tensor>& tensors) {
  if (tensors.empty()) fail(op, "needs at least one tensor");
  std::vector<Tensor*> result(tensors.size());
  std::ranges::transform(tensors, result.begin(), [](Tensor& tensor) { return &tensor; });
  return result;
}

/// Concatenates, or with `new_axis` stacks.
Tensor join(const OpInfo& op, std::vector<Tensor>& tensors, int64_t wanted, bool new_axis) {
  const std::vector<Tensor*> inputs = pointers(op.name, tensors);
  const OpScope scope(op, inputs, Inputs::same);
  const Array& first = array_of(tensors[0]);
  const std::size_t axis = wrap_axis(op.name, wanted, first.rank() + (new_axis ? 1 : 0));
  auto piece_shape = [&](const Tensor& t) { return new_axis ? with_axis(t.shape(), axis, 1) : t.shape(); };

  Shape shape = with_size(piece_shape(tensors[0]), axis, 0);
  std::vector<int64_t> sizes;
  for (const Tensor& tensor : tensors) {
    if (tensor.shape().size() != first.rank() || with_size(piece_shape(tensor), axis, shape[axis]) != shape) {
      fail(op.name, "cannot join ", first, " and ", array_of(tensor), " (tensor ", sizes.size(), ") along axis ",
           wanted);
    }
    sizes.push_back(piece_shape(tensor)[axis]);
    shape[axis] += sizes.back();
    checked_numel(op.name, shape);
  }

  Tensor y = wrap(Array(shape, scope.dtype(), first.device()));
  for (int64_t i = 0, start = 0; i < std::ssize(tensors); start += sizes[i++]) {
    copy_into(new_axis ? array_of(y).selected(axis, i) : array_of(y).sliced(axis, start, sizes[i]),
              array_of(tensors[i]));
  }
  if (Entry* entry = put_on_tape(y, op.name, std::vector<const Tensor*>(inputs.begin(), inputs.end()))) {
    entry->backward = [sizes, axis = static_cast<int64_t>(axis), new_axis](Backward& b) {
      for (int64_t i = 0, start = 0; i < std::ssize(sizes); start += sizes[i++]) {
        if (b.needs(i))
          b.give(i, new_axis ? select(b.grad(), axis, i) : slice(b.grad(), axis, start, start + sizes[i]));
      }
    };
  }
  return y;
}

Tensor triangle(const char* op, const Tensor& x, int64_t diagonal, bool lower) {
  if (array_of(x, op).rank() < 2) fail(op, "needs at least two axes, but got ", array_of(x));
  const WithPolicy no_casts(nullptr);
  const int64_t edge = std::clamp(diagonal, -x.size(-2), x.size(-1));
  const DType places = x.size(-2) + x.size(-1) < 1 << 24 ? DType::f32 : DType::i64;  // a vector holds more floats
  const Tensor columns = arange(x.size(-1), places, x.device());
  const Tensor on_edge = unsqueeze(arange(edge, edge + x.size(-2), 1, places, x.device()), 1);
  return where(lower ? columns <= on_edge : columns >= on_edge, x, zeros({}, x.dtype(), x.device()));
}

/// The places, in row-major order, at which a mask holds.
Array places_in(const Tensor& mask) {
  refuse_in_recording("operator[]", "indexing by a mask, which makes a shape depend on values",
                      "choose with where(), or pass the indices in");
  const std::vector<std::uint8_t> holds = mask.to_vector<std::uint8_t>();
  std::vector<int64_t> places;
  for (int64_t i = 0; i < std::ssize(holds); ++i) {
    if (holds[i] != 0) places.push_back(i);
  }
  return Array::from_host(places.data(), {std::ssize(places)}, DType::i64, mask.device());
}

Tensor pick_by_mask(const Tensor& x, const Tensor& mask) {
  const std::size_t axes = mask.shape().size();
  if (axes > x.shape().size() || leading(x.shape(), axes) != mask.shape())
    fail("operator[]", "the mask ", array_of(mask), " does not match the leading axes of ", array_of(x));
  return pick_listed("operator[]", axes == 0 ? unsqueeze(x, 0) : flatten(x, 0, mask.dim() - 1), 0, places_in(mask));
}

Tensor pick_by_integers(const Tensor& x, const Tensor& index) {
  const Tensor given = wrap(index_array("operator[]", index));
  if (x.dim() == 0) fail("operator[]", "needs an axis to index, but got ", array_of(x));
  Shape shape = given.shape();
  for (int64_t axis = 1; axis < x.dim(); ++axis) shape.push_back(x.size(axis));
  const Tensor places = [&] {
    const Bookkeeping bookkeeping;
    return where(given < 0 && given >= -x.size(0), given + x.size(0), given);
  }();
  return reshape(pick_listed("operator[]", x, 0, array_of(places)), shape);
}

}  // namespace

Tensor Tensor::operator[](const Tensor& index) const {
  require_same_device("operator[]", array_of(*this, "operator[]"), array_of(index, "operator[]"));
  Tensor picked = index.dtype() == DType::boolean ? pick_by_mask(*this, index) : pick_by_integers(*this, index);
  array_of(picked).storage()->is_picked = true;
  return picked;
}

const Tensor& Tensor::as_target(const char* op) const {
  const std::shared_ptr<Storage>& storage = array_of(*this, op).storage();
  if (storage->is_picked && storage.use_count() == 1 && Access::state(*this).use_count() == 1) {
    fail(op, "indexing by a tensor makes a copy, so this write to the ", array_of(*this),
         " would be lost: use index_copy_, scatter_add or x.copy_(where(mask, value, x))");
  }
  return *this;
}

const Tensor& index_copy_(const Tensor& x, int64_t axis, const Tensor& index, const Tensor& source) {
  const char* op = "index_copy_";
  const Array& table = array_of(x, op);
  const std::size_t at = wrap_axis(op, axis, table.rank());
  const Array given = index_array(op, index);
  if (given.rank() > 1) fail(op, "the index must be a list, but is ", given);
  const Array list = given.reshaped({given.numel()});
  const Shape shape = with_size(table.shape(), at, list.numel());
  if (array_of(source, op).shape() != shape) {
    fail(op, list.numel(), " entries along axis ", axis, " of ", table, " need a source of ", shape, ", but got ",
         array_of(source));
  }
  writable(op, x, nullptr);
  if (is_grad_enabled() && source.requires_grad())
    fail(op, "a write in place has no gradient, and the source ", array_of(source), " wants one: write under NoGrad");
  if (!is_floating(table.dtype()) && promote_types(table.dtype(), source.dtype()) != table.dtype())
    fail(op, table, " cannot hold the values of ", array_of(source), ": convert them with to()");
  if (list.numel() > 1) {  // on a GPU, two writes to one place would race
    const Bookkeeping bookkeeping;
    const Tensor sorted = topk(wrap(list), list.numel()).values;
    const Tensor repeats = slice(sorted, 0, 1) == slice(sorted, 0, 0, -1);
    const Tensor repeated = max(where(repeats, slice(sorted, 0, 1).to(DType::f64), -INFINITY));
    require(op, array_of(!any(repeats)), "no index may repeat, but this one does: ", &array_of(repeated));
  }
  const Array items = convert(array_of(source), table.dtype());
  const Array dense = contiguous(table);
  scatter_into(op, dense, at, repeated_index(list, shape, at), items.may_overlap(dense) ? detail::clone(items) : items);
  if (!table.is_contiguous()) copy_into(table, dense);
  return x;
}

Tensor clone(const Tensor& x) {
  Tensor y = wrap(detail::clone(array_of(x, "clone")));
  if (Entry* entry = put_on_tape(y, "clone", {&x})) entry->backward = pass_gradient;
  return y;
}

Tensor concat(std::vector<Tensor> tensors, int64_t axis) { return join(op::concat, tensors, axis, false); }

Tensor stack(std::vector<Tensor> tensors, int64_t axis) { return join(op::stack, tensors, axis, true); }

Tensor pad(const Tensor& x, const std::vector<int64_t>& widths, double value) {
  const Array& array = array_of(x, "pad");
  if (widths.size() % 2 != 0 || widths.size() > 2 * array.rank()) {
    fail("pad", "needs two widths for each of the last axes of ", array, ", but got ", widths.size());
  }
  require_storable("pad", value, array.dtype());
  Shape shape = array.shape();
  for (std::size_t i = 0; i < widths.size(); ++i) {
    if (widths[i] < 0) fail("pad", "a width is ", widths[i], ": use slice to crop");
    checked_numel("pad", {widths[i]});
    shape[array.rank() - 1 - i / 2] += widths[i];
  }
  checked_numel("pad", shape);
  auto inside = [widths, sizes = array.shape()](Tensor padded) {
    for (std::size_t i = 0; i < widths.size(); i += 2) {
      const std::size_t axis = sizes.size() - 1 - i / 2;
      padded = slice(padded, static_cast<int64_t>(axis), widths[i], widths[i] + sizes[axis]);
    }
    return padded;
  };
  Tensor y = wrap(filled(shape, value, derived_dtype(array.dtype()), array.device()));
  copy_into(array_of(inside(y)), array);
  if (Entry* entry = put_on_tape(y, "pad", {&x}))
    entry->backward = [inside](Backward& b) { b.give(0, inside(b.grad())); };
  return y;
}

Tensor tril(const Tensor& x, int64_t diagonal) { return triangle("tril", x, diagonal, true); }

Tensor triu(const Tensor& x, int64_t diagonal) { return triangle("triu", x, diagonal, false); }

Tensor gather(const Tensor& x, int64_t axis, const Tensor& index) {
  const std::size_t at = wrap_axis("gather", axis, array_of(x, "gather").rank());
  const Tensor places = wrap(index_array("gather", index));
  return pick("gather", corner("gather", x, places.shape(), at), at, places);
}

Tensor index_select(const Tensor& x, int64_t axis, const Tensor& index) {
  const std::size_t at = wrap_axis("index_select", axis, array_of(x, "index_select").rank());
  const Array list = index_array("index_select", index);
  if (list.rank() > 1) fail("index_select", "the index must be a list, but is ", list);
  return pick_listed("index_select", x, at, list);
}

Tensor embedding(const Tensor& indices, const Tensor& weight, const EmbeddingOptions& options) {
  const Array places = index_array("embedding", indices);
  const Array& table = array_of(weight, "embedding");
  if (table.rank() != 2) fail("embedding", "the weight must be [count, width], but is ", table);
  const int64_t count = table.shape()[0];
  const int64_t padding = options.padding_idx.value_or(0);
  if (options.padding_idx && (padding < -count || padding >= count)) fail_index("embedding", padding, count);
  Tensor rows =
      reshape(pick_listed("embedding", weight, 0, places), with_axis(places.shape(), places.rank(), table.shape()[1]));
  if (!options.padding_idx || !rows.requires_grad()) return rows;
  const WithPolicy no_casts(nullptr);
  return where(unsqueeze(wrap(places), -1) == (padding + count) % count, rows.detach(), rows);
}

Tensor scatter_add(Tensor x, int64_t axis, const Tensor& index, Tensor source) {
  const OpScope scope(op::scatter_add, {&x, &source}, Inputs::same);
  const std::size_t at = wrap_axis("scatter_add", axis, x.shape().size());
  const Tensor places = wrap(index_array("scatter_add", index));
  const Tensor items = corner("scatter_add", source, places.shape(), {});
  const Shape reached = corner("scatter_add", x, places.shape(), at).shape();
  if (reached == x.shape()) return add_at("scatter_add", x, at, places, items);

  std::vector<int64_t> rest;  // a smaller index adds to one corner
  for (std::size_t i = reached.size(); i-- > 0;) rest.insert(rest.end(), {0, x.shape()[i] - reached[i]});
  const Tensor sums = add_at("scatter_add", zeros(reached, compute_type(x.dtype()), x.device()), at, places, items);
  return scope.finish(x + pad(sums, rest));
}

Tensor one_hot(const Tensor& index, int64_t classes) {
  const Tensor places = unsqueeze(wrap(index_array("one_hot", index)), -1);
  if (classes < 0) fail("one_hot", "the number of classes must not be negative, but is ", classes);
  const std::size_t last = index.shape().size();
  const Tensor nothing = expand(zeros({}, DType::i64, index.device()), with_size(places.shape(), last, classes));
  return add_at("one_hot", nothing, last, places, ones_like(places));
}

}  // namespace mantissa
