// Rows for linalg. Each shrinks a random matrix, and adds numbers from 1 to 2 to its diagonal, which makes it well
// conditioned and keeps its eigenvalues apart. A decomposition is checked through a product of its parts that depends
// on neither their signs nor their order.
#include "op_table.h"
#include "tensor/shape_rules.h"

namespace {

using namespace mantissa::linalg;  // NOLINT(google-build-using-namespace)
using Square = std::vector<std::vector<long double>>;

Tensor swapped(const Tensor& x) { return transpose(x, -2, -1); }

double diagonal_at(int64_t row, int64_t size) { return 1 + static_cast<double>(row) / static_cast<double>(size); }
double scale_for(int64_t size) { return 1 / std::exp2(std::ceil(std::log2(8 * size + 1))); }

Tensor conditioned(const Tensor& x, bool is_symmetric = false) {
  if (!is_floating(x.dtype())) return x;
  const int64_t m = x.size(-2), n = x.size(-1);
  const Reference steps = tabulate({m, n}, [&](const Index& i) { return i[0] == i[1] ? diagonal_at(i[0], n) : 0; });
  return (is_symmetric ? tril(x) + swapped(tril(x, -1)) : x) * scale_for(n) +
         tensor(steps.data, {m, n}, x.dtype(), x.device());
}

/// The same, for the matrix in the batch that index `i` lies in.
Square conditioned(const Reference& x, const Index& i, bool is_symmetric = false) {
  const int64_t m = x.shape[-2], n = x.shape[-1];
  Square a(m, std::vector<long double>(n));
  for (int64_t r = 0; r < m; ++r) {
    for (int64_t c = 0; c < n; ++c) {
      const Index at = is_symmetric && c > r ? with(with(i, -2, c), -1, r) : with(with(i, -2, r), -1, c);
      a[r][c] = x(at) * scale_for(n) + (r == c ? diagonal_at(r, n) : 0);
    }
  }
  return a;
}

/// Fills each matrix of a result with `make(index of its corner)`.
Reference by_matrix(const Shape& shape, const std::function<Square(const Index&)>& make) {
  Square current;
  return tabulate(shape, [&](const Index& i) {
    if (i[-1] == 0 && i[-2] == 0) current = make(i);
    return static_cast<double>(current[i[-2]][i[-1]]);
  });
}

/// Gauss-Jordan elimination, which leaves the pivots on the diagonal of `a`. A dominant diagonal needs no exchanges.
Square eliminated(Square& a, Square b) {
  for (std::size_t k = 0; k < a.size(); ++k) {
    for (std::size_t r = 0; r < a.size(); ++r) {
      const long double factor = r == k ? 0 : a[r][k] / a[k][k];
      for (Square* side : {&a, &b}) {
        for (std::size_t c = 0; c < (*side)[r].size(); ++c) (*side)[r][c] -= factor * (*side)[k][c];
      }
    }
  }
  for (std::size_t r = 0; r < a.size(); ++r) {
    for (long double& value : b[r]) value /= a[r][r];
  }
  return b;
}

/// With `keeps`, only the elements (row, column) that it holds for are read.
Reference solution(const References& x, const std::function<bool(int64_t, int64_t)>& keeps) {
  return by_matrix(common_shape({{with(x[0].shape, -1, 1), {}}, x[1]}), [&](const Index& i) {
    Square a = conditioned(x[0], i), b(a.size(), std::vector<long double>(x[1].shape[-1]));
    for (int64_t r = 0; r < std::ssize(a); ++r) {
      for (int64_t c = 0; c < std::ssize(a); ++c) a[r][c] *= keeps(r, c) ? 1 : 0;
      for (int64_t c = 0; c < x[1].shape[-1]; ++c) b[r][c] = x[1](with(with(i, -2, r), -1, c));
    }
    return eliminated(a, b);
  });
}

Square cholesky_of(Square a) {
  for (std::size_t c = 0; c < a.size(); ++c) {
    for (std::size_t r = 0; r < a.size(); ++r) {
      for (std::size_t k = 0; k < c; ++k) a[r][c] -= a[r][k] * a[c][k];
      a[r][c] = r < c ? 0 : r == c ? std::sqrt(a[r][c]) : a[r][c] / a[c][c];
    }
  }
  return a;
}

/// a a'
Square gram_of(const Square& a) {
  Square gram(a.size(), std::vector<long double>(a.size()));
  for (std::size_t r = 0; r < a.size(); ++r) {
    for (std::size_t c = 0; c < a.size(); ++c) {
      for (std::size_t k = 0; k < a[r].size(); ++k) gram[r][c] += a[r][k] * a[c][k];
    }
  }
  return gram;
}

}  // namespace

void add_linalg_rows(std::vector<OpRow>& table) {
  const auto squares = each({{3, 3}, {2, 2, 2}, {0, 2, 2}, {0, 0}, {1, 1}, {3, 75, 75}});
  const auto rectangles = each({{4, 3}, {2, 2, 3}, {3, 3}, {0, 2, 2}, {2, 0}, {3, 40, 35}});
  const std::vector<Inputs> systems = {{in({3, 3}), in({3, 2})},
                                       {in({2, 1, 2, 2}), in({3, 2, 1})},
                                       {in({2, 2}), in({3, 2, 2})},
                                       {in({2, 2}), in({2, 0})},
                                       {in({2, 75, 75}), in({2, 75, 70})}};
  const Tensor wide = ones({2, 3}), singular = reshape(arange(1.0, 10.0), {3, 3});
  auto add = [&](const std::string& name, const std::function<Tensor(const Tensors&)>& op,
                 std::function<Reference(const References&)> reference, std::vector<Inputs> cases,
                 std::vector<BadCall> bad) {
    table.push_back({name, rounded_once(op), std::move(reference), std::move(cases), Gives::floating, std::move(bad)});
  };

  add("linalg::cholesky", OP(cholesky(conditioned(x[0], true))),
      IS(by_matrix(x[0].shape, [&](const Index& i) { return cholesky_of(conditioned(x[0], i, true)); })), squares,
      {BAD(cholesky(wide), "square", "f32[2, 3]"),
       BAD(cholesky(stack({eye(2), ones({2, 2})})), "matrix 1 of the batch", "not positive definite", "order 2"),
       BAD(cholesky(eye(90) * (arange(90) != 70)), "the matrix is not positive definite", "order 71")});
  add("linalg::solve", OP(solve(conditioned(x[0]), x[1])), IS(solution(x, [](int64_t, int64_t) { return true; })),
      systems,
      {BAD(solve(singular, ones({3})), "singular", "column 2"), BAD(solve(eye(2), ones({3})), "f32[2, 2]", "f32[3]")});
  for (const bool upper : {false, true}) {
    add(upper ? "linalg::solve_triangular upper" : "linalg::solve_triangular lower",
        OP(solve_triangular(conditioned(x[0]), x[1], {upper})),
        IS(solution(x, [=](int64_t r, int64_t c) { return upper ? c >= r : c <= r; })), systems,
        {BAD(solve_triangular(eye(90) * (arange(90) != 70), ones({90}), {upper}), "singular", "row 70")});
  }
  auto inverse = [](const References& x) {
    const int64_t n = x[0].shape[-1];
    return solution({x[0], tabulate({n, n}, [](const Index& i) { return i[0] == i[1]; })},
                    [](int64_t, int64_t) { return true; });
  };
  add("linalg::inv", OP(inv(conditioned(x[0]))), inverse, squares,
      {BAD(inv(zeros({2, 2})), "singular", "column 0"), BAD(inv(ones({2})), "matrices")});
  auto log_determinant = [](const References& x) {
    return tabulate(detail::leading(x[0].shape, x[0].shape.size() - 2), [&](const Index& i) {
      Square a = conditioned(x[0], detail::with_axis(detail::with_axis(i, i.size(), 0), i.size(), 0));
      eliminated(a, Square(a.size()));
      long double sum = 0;
      for (std::size_t k = 0; k < a.size(); ++k) sum += std::log(a[k][k]);
      return static_cast<double>(sum);
    });
  };
  add("linalg::slogdet", OP(slogdet(conditioned(x[0])).logabsdet), log_determinant, squares,
      {BAD(slogdet(wide), "square")});

  // Each decomposition is put together again as a a'. The quarter keeps the result near 1.
  auto grams = [](const Reference& x, bool is_symmetric) {
    Reference gram = by_matrix(with(x.shape, -1, x.shape[-2]),
                               [&](const Index& i) { return gram_of(conditioned(x, i, is_symmetric)); });
    for (double& value : gram.data) value /= 4;
    return gram;
  };
  auto gram = [](const Tensor& half) { return matmul(half, swapped(half)) / 4; };
  auto from_eigh = [=](const Tensors& x) {
    const auto [eigenvalues, eigenvectors] = eigh(conditioned(x[0], true));
    return gram(eigenvectors * unsqueeze(eigenvalues, -2));
  };
  add("linalg::eigh", from_eigh, IS(grams(x[0], true)), squares, {BAD(eigh(wide), "square")});
  auto from_svd = [=](const Tensors& x) {
    const auto [u, s, vh] = svd(conditioned(x[0]));
    return gram(matmul(u * unsqueeze(s, -2), vh));
  };
  add("linalg::svd", from_svd, IS(grams(x[0], false)), rectangles, {BAD(svd(ones({2})), "matrices")});
  auto from_qr = [=](const Tensors& x) {
    const auto [q, r] = qr(conditioned(x[0]));
    return gram(matmul(q, r));
  };
  add("linalg::qr", from_qr, IS(grams(x[0], false)), rectangles, {BAD(qr(ones({2})), "matrices")});
}
