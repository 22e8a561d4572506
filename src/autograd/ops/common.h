// What several ops share, mostly checks on their arguments.
#pragma once

#include "../policy/op_scope.h"
#include "ops.h"

namespace mantissa::detail {

/// Fails unless `value` can be stored in `dtype` without losing its meaning: an integer in range, for an integer type.
void require_storable(const char* op, double value, DType dtype);

/// Fails unless `p` is from 0 to 1.
void require_probability(const char* op, const char* name, double p);

/// An integer tensor's array as i64.
Array index_array(const char* op, const Tensor& index);

/// Checks that `source`, which may be null, may be written into `target`. Returns its array, or a copy if the write
/// would disturb it.
Array writable(const char* op, const Tensor& target, const Tensor* source);

/// The dtype for a new tensor that takes after one of `dtype`: in fp64 mode, no floating one is narrower than f64.
inline DType derived_dtype(DType dtype) {
  return is_floating(dtype) ? thread_state().default_dtype.value_or(dtype) : dtype;
}

/// Uniform random numbers for an array like `like`. They stay in [low, high) when they are rounded to its dtype.
Tensor uniform(const char* op, const Array& like, double low, double high);

/// Fails unless the tensor is floating.
void require_floating(const char* op, const Tensor& x);

/// What a loss makes of its terms.
Tensor reduced(const Tensor& terms, Reduction reduction);

/// A loss with a term for each element of the input, which `terms_of` computes in at least f32.
Tensor elementwise_loss(const OpInfo& op, Tensor& input, Tensor& target, Reduction reduction,
                        const std::function<Tensor(const Tensor&, const Tensor&)>& terms_of);

/// The terms of `binary_cross_entropy_with_logits`.
Tensor logit_loss(const Tensor& logits, const Tensor& target);
/// (x - mean) gain, with no overflow on the way.
Tensor standardize(const Tensor& x, const Tensor& mean, const Tensor& gain);

}  // namespace mantissa::detail
