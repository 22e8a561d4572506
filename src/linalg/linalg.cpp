// The ops of linear algebra, each with its derivative. Those are written with these same ops, so they hold to any
// order. A prime is a transpose, and g the gradient of the result.
#include "linalg.h"

#include "../autograd/ops/common.h"
#include "../autograd/ops/creation.h"
#include "../functions/functions.h"
#include "../tensor/kernels.h"
#include "../tensor/program/recorder.h"
#include "factorize.h"

namespace mantissa::linalg {

using namespace detail;
using factorize::Triangle;
using std::int64_t;

namespace {

/// Checks that `a` holds matrices, and casts it, and any `b`, to f32 or f64. No list of autocast can name these ops.
struct MatrixScope : OpScope {
  [[nodiscard]] MatrixScope(const char* op, bool needs_square, Tensor& a, Tensor* b = nullptr)
      : OpScope({op, CastClass::deny, true}, {&a, b}, Inputs::as_given) {
    require_floating(op, a);
    if (a.dim() < 2 || (needs_square && a.size(-1) != a.size(-2)))
      fail(op, needs_square ? "needs square" : "needs", " matrices in the last two axes, but got ", array_of(a));
    if (a.device().is_cuda())
      refuse_in_recording(op, "linear algebra on a GPU, which goes through the host", "do it outside, or on the CPU");
    a = cast(a, compute_type(dtype()));
    if (b) *b = cast(*b, a.dtype());
  }
};

/// Matrices as the routines take them, and back.
Array on_host(const Tensor& x) {
  const Shape& shape = x.shape();
  return transfer(array_of(x), Device::cpu()).reshaped({product(shape, 0, shape.size() - 2), shape[-2], shape[-1]});
}
Tensor batched_like(const Tensor& model, const Array& matrices) {
  Shape shape = model.shape();
  shape[-2] = matrices.shape()[1];
  shape[-1] = matrices.shape()[2];
  return wrap(transfer(matrices.reshaped(shape), model.device()));
}

/// Runs a decomposition. `derivative` takes its result and the gradient of that to the gradient of `a`.
template <class Derivative>
Tensor decomposed(const char* op, Array (*decompose)(const char*, const Array&), const Tensor& a,
                  Derivative derivative) {
  Tensor result = batched_like(a, decompose(op, on_host(a)));
  if (Entry* entry = put_on_tape(result, op, {&a})) {
    entry->save(result);
    entry->backward = [derivative](Backward& b) { b.give(0, derivative(b.saved(0), b.grad())); };
  }
  return result;
}

Tensor transposed(const Tensor& x) { return transpose(x, -2, -1); }
Tensor rows_of(const Tensor& x, int64_t first, int64_t count) { return slice(x, -2, first, first + count); }
Tensor identity_like(const Tensor& x) { return eye(x.size(-1), x.dtype(), x.device()); }
/// The symmetric matrix with the lower triangle of x.
Tensor mirrored(const Tensor& x) { return tril(x) + transposed(tril(x, -1)); }
/// The lower triangle of l' g, for a lower triangular l, with anything above it. Bands of rows skip most of the zeros.
Tensor lower_of_product(const Tensor& l, const Tensor& g) {
  const int64_t n = l.size(-1), band = std::max<int64_t>(64, n / 4);
  if (n <= band) return matmul(transposed(l), g);
  std::vector<Tensor> bands;
  for (int64_t first = 0; first < n; first += band) {
    const int64_t end = std::min(n, first + band);
    const Tensor left = slice(rows_of(l, first, n - first), -1, first, end);
    bands.push_back(pad(matmul(transposed(left), slice(rows_of(g, first, n - first), -1, 0, end)), {0, n - end}));
  }
  return concat(bands, -2);
}
Tensor minus_transpose(const Tensor& x) { return x - transposed(x); }
/// A row that tells which vectors, among the columns, the loss does not depend on.
Tensor is_unused(const Tensor& gradient) { return all(gradient == 0, -2, true); }
/// How much each pair of vectors turns. Where their values are equal, that is not finite, unless neither is in use.
Tensor over_gaps(const Tensor& turn, const Tensor& gaps, const Tensor& unused) {
  const Tensor is_harmless = (unused && transposed(unused)) || identity_like(gaps) > 0;
  return turn / where(is_harmless && gaps == 0, 1.0, gaps);
}
/// Element (i, j) is values[j] - values[i], for a row of values.
Tensor gaps_between(const Tensor& values) { return values - transposed(values); }

/// Solves a x = b for operands of one batch shape, with a triangle of `a`, or all of it. Then db = a'^-1 g, and
/// da = -db x', in the part that was read.
Tensor solved(const char* op, const Tensor& a, const Tensor& b, std::optional<Triangle> part) {
  Array x = on_host(b);
  if (part) {
    x = factorize::solve_triangular(op, on_host(a), x, *part);
  } else {
    const factorize::Lu lu = factorize::lu(op, on_host(a), true);
    x = gather(op, x, 1, lu.order.expanded(x.shape()));
    x = factorize::solve_triangular(op, lu.factors, x, {.has_unit_diagonal = true});
    x = factorize::solve_triangular(op, lu.factors, x, {.is_upper = true});
  }
  Tensor result = batched_like(b, x);
  if (Entry* entry = put_on_tape(result, op, {&a, &b})) {
    entry->save(a);
    entry->save(entry->wants(0) ? result : Tensor());
    entry->backward = [op, part](Backward& back) {
      const auto flipped = part ? std::optional(Triangle{!part->is_upper, part->has_unit_diagonal}) : part;
      const Tensor db = solved(op, transposed(back.saved(0)), back.grad(), flipped);
      back.give(1, db);
      if (!back.needs(0)) return;
      const Tensor da = matmul(-db, transposed(back.saved(1)));
      const int64_t skipped = part && part->has_unit_diagonal ? 1 : 0;
      back.give(0, !part ? da : part->is_upper ? triu(da, skipped) : tril(da, -skipped));
    };
  }
  return result;
}

Tensor solve_broadcast(const char* op, Tensor a, Tensor b, std::optional<Triangle> part) {
  const MatrixScope scope(op, true, a, &b);
  // As in PyTorch, `solve` also takes a batch of vectors.
  const bool has_vectors = b.dim() == 1 || (!part && b.shape() == leading(a.shape(), a.dim() - 1));
  const Tensor columns = has_vectors ? unsqueeze(b, -1) : b;
  Shape batch = leading(a.shape(), a.dim() - 2);
  if (columns.dim() < 2 || columns.size(-2) != a.size(-1) ||
      !broadcast_with(batch, leading(columns.shape(), columns.dim() - 2))) {
    fail(op, "the matrices ", array_of(a), " need right-hand sides of [", a.size(-1), "] or [..., ", a.size(-1),
         ", k], whose leading axes broadcast with theirs, but got ", array_of(b));
  }
  auto in_batch = [&](const Tensor& x) {
    const Shape shape = with_axis(with_axis(batch, batch.size(), x.size(-2)), batch.size() + 1, x.size(-1));
    return shape == x.shape() ? x : expand(x, shape);
  };
  if (a.dim() == 2 && columns.dim() > 2) {  // one matrix is factorised once, for the columns of all
    const Tensor stacked = transposed(columns);
    const Tensor rows = reshape(stacked, {product(stacked.shape(), 0, stacked.dim() - 1), a.size(-1)});
    return clone(transposed(reshape(transposed(solved(op, a, transposed(rows), part)), stacked.shape())));
  }
  const Tensor x = solved(op, in_batch(a), in_batch(columns), part);
  return has_vectors ? squeeze(x, -1) : x;
}

Tensor inverse(const char* op, const Tensor& a) { return solved(op, a, expand(identity_like(a), a.shape()), {}); }

/// For at least as many rows as columns: da = (dq + q mirrored(r dr' - dq' q)) r'^-1.
Qr tall_qr(const char* op, const Tensor& a) {
  const int64_t m = a.size(-2), n = a.size(-1);
  const Tensor both = decomposed(op, factorize::qr, a, [=](const Tensor& result, const Tensor& g) {
    const Tensor q = rows_of(result, 0, m), r = rows_of(result, m, n), dq = rows_of(g, 0, m), dr = rows_of(g, m, n);
    const Tensor total = dq + matmul(q, mirrored(matmul(r, transposed(dr)) - matmul(transposed(dq), q)));
    return transposed(solved("linalg::qr's backward", r, transposed(total), Triangle{.is_upper = true}));
  });
  return {clone(rows_of(both, 0, m)), triu(rows_of(both, m, n))};
}

}  // namespace

// da = l'^-1 p l^-1, where p is half of mirrored(l' g). Like `a`, it is symmetric.
Tensor cholesky(Tensor a) {
  constexpr const char* op = "linalg::cholesky";
  const MatrixScope scope(op, true, a);
  return decomposed(op, factorize::cholesky, a, [](const Tensor& l, const Tensor& g) {
    const Tensor upper = transposed(l);
    const Tensor p = 0.5 * mirrored(lower_of_product(l, g));
    return solved(op, upper, transposed(solved(op, upper, p, Triangle{.is_upper = true})), Triangle{.is_upper = true});
  });
}

Tensor solve(Tensor a, Tensor b) { return solve_broadcast("linalg::solve", std::move(a), std::move(b), {}); }

Tensor solve_triangular(Tensor a, Tensor b, const TriangularOptions& options) {
  return solve_broadcast("linalg::solve_triangular", std::move(a), std::move(b),
                         Triangle{options.upper, options.unitriangular});
}

Tensor inv(Tensor a) {
  const MatrixScope scope("linalg::inv", true, a);
  return inverse("linalg::inv", a);
}

// da = g a'^-1
Slogdet slogdet(Tensor a) {
  constexpr const char* op = "linalg::slogdet";
  const MatrixScope scope(op, true, a);
  const factorize::Lu lu = factorize::lu(op, on_host(a), false);
  const Tensor pivots = diagonal(batched_like(a, lu.factors), 0, -2, -1);
  const Tensor swaps = reshape(batched_like(a, lu.sign), leading(a.shape(), a.dim() - 2));
  Slogdet result{swaps * prod(sign(pivots), -1), sum(log(abs(pivots.to(DType::f64))), -1).to(a.dtype())};
  if (Entry* entry = put_on_tape(result.logabsdet, op, {&a})) {
    entry->save(a);
    entry->backward = [](Backward& b) {
      b.give(0, unsqueeze(unsqueeze(b.grad(), -1), -1) * inverse("linalg::slogdet's backward", transposed(b.saved(0))));
    };
  }
  return result;
}

// da = v (diag(dvalues) + (v' dv - dv' v) / (2 gaps)) v'
Eigh eigh(Tensor a) {
  constexpr const char* op = "linalg::eigh";
  const MatrixScope scope(op, true, a);
  const int64_t n = a.size(-1);
  const Tensor both = decomposed(op, factorize::eigh, a, [=](const Tensor& result, const Tensor& g) {
    const Tensor v = rows_of(result, 0, n), turn = minus_transpose(matmul(transposed(v), rows_of(g, 0, n)));
    const Tensor inner = identity_like(v) * rows_of(g, n, 1) +
                         over_gaps(turn, 2 * gaps_between(rows_of(result, n, 1)), is_unused(rows_of(g, 0, n)));
    return matmul(matmul(v, inner), transposed(v));
  });
  return {clone(select(both, -2, n)), clone(rows_of(both, 0, n))};
}

Qr qr(Tensor a) {
  constexpr const char* op = "linalg::qr";
  const MatrixScope scope(op, false, a);
  const int64_t m = a.size(-2);
  if (m >= a.size(-1)) return tall_qr(op, a);
  const auto [q, square] = tall_qr(op, slice(a, -1, 0, m));  // the first columns decide q
  return {q, concat({square, matmul(transposed(q), slice(a, -1, m))}, -1)};
}

// Within the spans of u and v, this is like `eigh`, for the squares of the singular values. A matrix that is not square
// also turns one of the two out of its span.
Svd svd(Tensor a) {
  constexpr const char* op = "linalg::svd";
  const MatrixScope scope(op, false, a);
  const int64_t m = a.size(-2), n = a.size(-1);
  const Tensor all = decomposed(op, factorize::svd, a, [=](const Tensor& result, const Tensor& g) {
    const Tensor u = rows_of(result, 0, m), v = rows_of(result, m, n), s = rows_of(result, m + n, 1);
    const Tensor du = rows_of(g, 0, m), dv = rows_of(g, m, n);
    const Tensor within_u = matmul(transposed(u), du), within_v = matmul(transposed(v), dv);
    const Tensor turn = minus_transpose(within_u) * s + transposed(s) * minus_transpose(within_v);
    const Tensor inner = identity_like(s) * rows_of(g, m + n, 1) +
                         over_gaps(turn, gaps_between(s) * (s + transposed(s)), is_unused(rows_of(g, 0, m + n)));
    Tensor left = matmul(u, inner);
    auto over_values = [&](const Tensor& out_of_span) {
      return out_of_span / where(is_unused(out_of_span) && s == 0, 1.0, s);
    };
    if (m > n) left = left + over_values(du - matmul(u, within_u));
    const Tensor da = matmul(left, transposed(v));
    return m >= n ? da : da + matmul(u, transposed(over_values(dv - matmul(v, within_v))));
  });
  return {clone(rows_of(all, 0, m)), clone(select(all, -2, m + n)), clone(transposed(rows_of(all, m, n)))};
}

}  // namespace mantissa::linalg
