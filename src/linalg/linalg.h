// Linear algebra on matrices in the last two axes; the others are a batch. All of it is differentiable to any order.
// Results are f64 if an input is, and otherwise f32, whatever the precision. A matrix with an inf or a NaN gives NaN.
// A tensor on a GPU goes through the host, so such a call cannot be compiled.
#pragma once

#include "../autograd/tensor.h"

namespace mantissa::linalg {

/// The lower triangular L with L L' = a, for a positive definite `a`, of which it reads the lower triangle.
Tensor cholesky(Tensor a);

/// The x with a x = b, for a square `a`. `b` is matrices [..., n, k], or vectors [n] or of the shape that a's rows
/// have.
Tensor solve(Tensor a, Tensor b);

/// Options of `solve_triangular`.
struct TriangularOptions {
  bool upper = false;          ///< which triangle of `a` it reads
  bool unitriangular = false;  ///< it takes the diagonal for ones
};
/// `solve` for a triangular `a`.
Tensor solve_triangular(Tensor a, Tensor b, const TriangularOptions& options = {});

/// The inverse. To multiply by it, `solve` is faster and more accurate.
Tensor inv(Tensor a);

/// The determinant is sign x exp(logabsdet). A singular matrix has 0 and -inf.
struct Slogdet {
  Tensor sign, logabsdet;
};
Slogdet slogdet(Tensor a);

/// a = V diag(eigenvalues) V', with the eigenvalues in rising order, and the eigenvectors as the columns of V.
struct Eigh {
  Tensor eigenvalues, eigenvectors;
};
/// For a symmetric `a`, of which it reads the lower triangle.
Eigh eigh(Tensor a);

/// a [m, n] = q r, where q [m, k] has orthonormal columns, r [k, n] is upper triangular, and k = min(m, n).
struct Qr {
  Tensor q, r;
};
Qr qr(Tensor a);

/// a [m, n] = u diag(s) vh, with u [m, k], the singular values s [k] in falling order, and vh [k, n].
struct Svd {
  Tensor u, s, vh;
};
Svd svd(Tensor a);

}  // namespace mantissa::linalg
