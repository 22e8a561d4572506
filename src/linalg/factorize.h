// Decompositions of Arrays [batch, rows, columns] on the CPU, in f32 or f64. `op` names the caller in errors.
#pragma once

#include "../tensor/array.h"

namespace mantissa::detail::factorize {

/// Which part of a square matrix is read.
struct Triangle {
  bool is_upper = false, has_unit_diagonal = false;
};

Array solve_triangular(const char* op, const Array& a, const Array& b, Triangle triangle);
Array cholesky(const char* op, const Array& a);

/// Rows `order` [batch, n, 1] of the matrix are L U. `factors` holds both, but for L's diagonal of ones. `sign`
/// [batch, 1, 1] is that of the permutation.
struct Lu {
  Array factors, order, sign;
};
Lu lu(const char* op, const Array& a, bool refuses_singular);

// Each of these writes the parts of its result side by side, so that they can share one entry on the tape.

/// [batch, n + 1, n]: the eigenvectors, and below them the eigenvalues.
Array eigh(const char* op, const Array& a);
/// For m >= n, [batch, m + n, n]: Q, and below it R.
Array qr(const char* op, const Array& a);
/// [batch, m + n + 1, min(m, n)]: U, below it V, and then the singular values.
Array svd(const char* op, const Array& a);

}  // namespace mantissa::detail::factorize
