// Eigen decomposes one matrix at a time, in f64. It is built for the baseline instruction set, so the two routines that
// models spend their time in split a large matrix in halves, and leave most of the arithmetic to our matrix product.
#include "factorize.h"

#include <Eigen/Cholesky>
#include <Eigen/Eigenvalues>
#include <Eigen/LU>
#include <Eigen/QR>
#include <Eigen/SVD>

#include "../tensor/kernels.h"
#include "../tensor/message.h"

namespace mantissa::detail::factorize {
namespace {

using Matrix = Eigen::MatrixXd;
using std::int64_t;

constexpr int64_t largest_block = 32;    // that is not split
constexpr int64_t columns_in_task = 64;  // of a triangular solve

/// Calls `visit(element, row, column)` for a part of one matrix in a batch.
template <class Visit>
void for_each_element(const Array& array, int64_t batch, int64_t first_column, int64_t columns, const Visit& visit) {
  const int64_t rows = array.shape()[1], down = array.strides()[1], across = array.strides()[2];
  with_compute_type(array.dtype(), [&]<class S>(S) {
    S* corner = array.data<S>() + batch * array.strides()[0] + first_column * across;
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) visit(corner[i * down + j * across], i, j);
    }
  });
}

Matrix read(const Array& from, int64_t batch, int64_t first_column = 0, int64_t most_columns = INT64_MAX) {
  Matrix matrix(from.shape()[1], std::min(from.shape()[2] - first_column, most_columns));
  for_each_element(from, batch, first_column, matrix.cols(),
                   [&](auto value, int64_t i, int64_t j) { matrix(i, j) = static_cast<double>(value); });
  return matrix;
}

void write(const Array& to, int64_t batch, const Matrix& matrix, int64_t first_column = 0) {
  for_each_element(to, batch, first_column, matrix.cols(),
                   [&]<class S>(S& value, int64_t i, int64_t j) { value = static_cast<S>(matrix(i, j)); });
}

/// Writes what `decompose` makes of a matrix, unless that is not finite. Then a step is skipped, as after any overflow.
template <class Decompose>
void write_if_finite(const Array& to, int64_t batch, const Matrix& a, const Decompose& decompose) {
  Matrix result = Matrix::Constant(to.shape()[1], to.shape()[2], NAN);
  if (a.allFinite()) decompose(result);
  write(to, batch, result);
}

template <class... Why>
[[noreturn]] void refuse(const Call& call, int64_t batch, const Why&... why) {
  fail(call.name, call.in[0]->shape()[0] > 1 ? text("matrix ", batch, " of the batch") : "the matrix", why...);
}

/// Where a block starts in the user's matrix.
int64_t first_row(const Call& call) { return call.as<kind::Routine>()->parameter; }

template <bool is_upper, bool has_unit_diagonal>
void solve_block(const Call& call, int64_t task) {
  const int64_t strips = ceil_div(call.in[1]->shape()[2], columns_in_task);
  const int64_t batch = task / strips, first = task % strips * columns_in_task;
  const Matrix a = read(*call.in[0], batch);
  Matrix x = read(*call.in[1], batch, first, columns_in_task).transpose();  // so that each unknown lies along memory
  for (int64_t n = a.rows(), done = 0; done < n; ++done) {
    const int64_t i = is_upper ? n - 1 - done : done, known = is_upper ? i + 1 : 0;
    x.col(i).noalias() -= x.middleCols(known, done) * a.row(i).segment(known, done).transpose();
    if (has_unit_diagonal) continue;
    if (a(i, i) == 0) refuse(call, batch, " is singular: its diagonal is 0 in row ", first_row(call) + i);
    x.col(i) /= a(i, i);
  }
  write(*call.out[0], batch, x.transpose(), first);
}

void cholesky_block(const Call& call, int64_t batch) {
  const Matrix a = read(*call.in[0], batch).triangularView<Eigen::Lower>();
  write_if_finite(*call.out[0], batch, a, [&](Matrix& result) {
    const Eigen::LLT<Matrix> llt(a);
    result = llt.matrixL();
    if (llt.info() == Eigen::Success) return;
    int64_t order = 1;
    while (order < a.rows() && Eigen::LLT<Matrix>(a.topLeftCorner(order, order).eval()).info() == Eigen::Success)
      ++order;
    refuse(call, batch, " is not positive definite: its leading minor of order ", first_row(call) + order,
           " is not positive. If it should be, add a little to its diagonal, or use f64");
  });
}

template <bool refuses_singular>
void lu_of(const Call& call, int64_t batch) {
  const Matrix a = read(*call.in[0], batch);
  const Eigen::PartialPivLU<Matrix> lu(a);
  const Matrix& factors = lu.matrixLU();
  Matrix order(a.rows(), 1);
  for (int64_t i = 0; i < a.rows(); ++i) order(lu.permutationP().indices()[i], 0) = static_cast<double>(i);
  write_if_finite(*call.out[0], batch, a, [&](Matrix& result) {
    result = factors;
    // Elimination leaves a dependent column with a pivot that is only the rounding of what was subtracted from it.
    for (int64_t i = 0; refuses_singular && i < a.rows(); ++i) {
      const double subtracted = factors.row(i).head(i).cwiseAbs().dot(factors.col(i).head(i).cwiseAbs());
      if (std::abs(factors(i, i)) <= 4 * std::numeric_limits<double>::epsilon() * subtracted)
        refuse(call, batch, " is singular: its column ", i, i > 0 ? " depends on those before it" : " is zero");
    }
  });
  write(*call.out[1], batch, order);
  write(*call.out[2], batch, Matrix::Constant(1, 1, static_cast<double>(lu.permutationP().determinant())));
}

void eigh_of(const Call& call, int64_t batch) {
  const Matrix a = read(*call.in[0], batch).triangularView<Eigen::Lower>();
  write_if_finite(*call.out[0], batch, a, [&](Matrix& result) {
    const Eigen::SelfAdjointEigenSolver<Matrix> solver(a);
    if (solver.info() != Eigen::Success) refuse(call, batch, " has eigenvalues that did not converge");
    result << solver.eigenvectors(), solver.eigenvalues().transpose();
  });
}

void qr_of(const Call& call, int64_t batch) {
  const Matrix a = read(*call.in[0], batch);
  write_if_finite(*call.out[0], batch, a, [&](Matrix& result) {
    const Eigen::HouseholderQR<Matrix> qr(a);
    Matrix q = Matrix::Identity(a.rows(), a.cols());
    qr.householderQ().applyThisOnTheLeft(q);
    result << q, Matrix(qr.matrixQR().topRows(a.cols()).triangularView<Eigen::Upper>());
  });
}

void svd_of(const Call& call, int64_t batch) {
  const Matrix a = read(*call.in[0], batch);
  write_if_finite(*call.out[0], batch, a, [&](Matrix& result) {
    constexpr int thin = Eigen::ComputeThinU | Eigen::ComputeThinV;
#if EIGEN_VERSION_AT_LEAST(3, 4, 90)
    const Eigen::BDCSVD<Matrix, thin> svd(a);
#else
    const Eigen::BDCSVD<Matrix> svd(a, thin);
#endif
    result << svd.matrixU(), svd.matrixV(), svd.singularValues().transpose();
  });
}

using Task = void (*)(const Call&, int64_t);

/// Runs a routine that has a task for each matrix of `a`.
void for_each_matrix(const char* op, Task task, const Array& a, Operands out, int64_t first_row = 0) {
  if (a.numel() == 0) return;
  const int64_t work = a.shape()[1] * a.shape()[2] * std::min(a.shape()[1], a.shape()[2]) + 256;
  launch({op, kind::Routine{task, a.shape()[0], work, first_row}, a.dtype(), out, {&a}});
}

Array packed(const char* op, Task task, const Array& a, int64_t rows, int64_t columns) {
  Array result({a.shape()[0], rows, columns}, a.dtype(), a.device());
  for_each_matrix(op, task, a, {&result});
  return result;
}

/// Rows or columns [first, first + count).
struct Span {
  int64_t first, count;
};
Array rows_of(const Array& a, Span rows) { return a.sliced(1, rows.first, rows.count); }
Array block_of(const Array& a, Span rows, Span columns) {
  return rows_of(a, rows).sliced(2, columns.first, columns.count);
}

std::pair<Span, Span> halves_of(int64_t n) {
  const int64_t half = round_up<int64_t>(n / 2, 8);
  return {{0, half}, {half, n - half}};
}

/// c - a b
Array minus_product(const Array& c, const Array& a, const Array& b) {
  Array result = multiply(a, b, nullptr, c.dtype());
  map_into(result, MapOp::sub, 0, c.dtype(), {.arrays = {&c, &result}});
  return result;
}

/// One half of the unknowns depends only on its own block of `a`. What it adds to the other half is a product.
void solve_into(const char* op, const Array& x, const Array& a, const Array& b, Triangle triangle, int64_t first_row) {
  const int64_t n = a.shape()[1];
  if (n <= largest_block) {
    constexpr Task tasks[2][2] = {{solve_block<false, false>, solve_block<false, true>},
                                  {solve_block<true, false>, solve_block<true, true>}};
    const kind::Routine routine{tasks[triangle.is_upper][triangle.has_unit_diagonal],
                                a.shape()[0] * ceil_div(b.shape()[2], columns_in_task),
                                n * (n + 8) * std::min(b.shape()[2], columns_in_task) + 256, first_row};
    return launch({op, routine, a.dtype(), {&x}, {&a, &b}});
  }
  auto [early, late] = halves_of(n);
  if (triangle.is_upper) std::swap(early, late);
  solve_into(op, rows_of(x, early), block_of(a, early, early), rows_of(b, early), triangle, first_row + early.first);
  const Array rest = minus_product(rows_of(b, late), block_of(a, late, early), rows_of(x, early));
  solve_into(op, rows_of(x, late), block_of(a, late, late), rest, triangle, first_row + late.first);
}

/// In halves, L11 L11' = A11, then L11 L21' = A21', and then L22 L22' = A22 - L21 L21'.
void cholesky_into(const char* op, const Array& l, const Array& a, int64_t first_row) {
  if (a.shape()[1] <= largest_block) return for_each_matrix(op, cholesky_block, a, {&l}, first_row);
  const auto [top, bottom] = halves_of(a.shape()[1]);
  cholesky_into(op, block_of(l, top, top), block_of(a, top, top), first_row);
  const Array across = solve_triangular(op, block_of(l, top, top), block_of(a, bottom, top).transposed(1, 2), {});
  copy_into(block_of(l, bottom, top), across.transposed(1, 2));
  fill(block_of(l, top, bottom), 0);
  const Array rest = minus_product(block_of(a, bottom, bottom), across.transposed(1, 2), across);
  cholesky_into(op, block_of(l, bottom, bottom), rest, first_row + bottom.first);
}

}  // namespace

Array solve_triangular(const char* op, const Array& a, const Array& b, Triangle triangle) {
  Array x(b.shape(), b.dtype(), b.device());
  if (x.numel() > 0) solve_into(op, x, a, b, triangle, 0);
  return x;
}

Array cholesky(const char* op, const Array& a) {
  Array l(a.shape(), a.dtype(), a.device());
  cholesky_into(op, l, a, 0);
  return l;
}

Lu lu(const char* op, const Array& a, bool refuses_singular) {
  Lu result{Array(a.shape(), a.dtype(), a.device()), Array(with_size(a.shape(), 2, 1), DType::i64, a.device()),
            filled({a.shape()[0], 1, 1}, 1, a.dtype(), a.device())};
  for_each_matrix(op, refuses_singular ? lu_of<true> : lu_of<false>, a, {&result.factors, &result.order, &result.sign});
  return result;
}

Array eigh(const char* op, const Array& a) { return packed(op, eigh_of, a, a.shape()[1] + 1, a.shape()[2]); }

Array qr(const char* op, const Array& a) { return packed(op, qr_of, a, a.shape()[1] + a.shape()[2], a.shape()[2]); }

Array svd(const char* op, const Array& a) {
  return packed(op, svd_of, a, a.shape()[1] + a.shape()[2] + 1, std::min(a.shape()[1], a.shape()[2]));
}

}  // namespace mantissa::detail::factorize
