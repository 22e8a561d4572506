// Copies that turn rows into columns. Element by element, each would use a few bytes of every cache line that it reads.
#pragma once

#include "matrix.h"
#include "stream.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {

/// to[j, i] = from[i, j], by way of S, for `from` [rows, columns]. The rows of both lie along memory.
template <class S>
void transpose(const Matrix& to, const Matrix& from, int64_t rows, int64_t columns);

/// to = from, by way of S. In one of the two, the columns may lie along memory instead of the rows.
template <class S>
[[gnu::noinline]] void copy_matrix(const Matrix& to, const Matrix& from, int64_t rows, int64_t columns);

/// Runs a copy or a cast whose two operands lie along memory on different axes. Returns false for any other.
bool copy_by_transposing(const Call& call);

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
