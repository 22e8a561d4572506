#include "common.h"

#include <cmath>

#include "../../tensor/kernels.h"

namespace mantissa::detail {

void require_storable(const char* op, double value, DType dtype) {
  if (is_floating(dtype)) return;
  const double limit = dtype == DType::i64 ? 0x1p53 : dtype == DType::i32 ? 0x1p31 : dtype == DType::u8 ? 256 : 2;
  const double lowest = size_of(dtype) == 1 ? 0 : -limit;
  if (dtype == DType::i64 && std::abs(value) >= limit && std::isfinite(value)) {
    fail(op, "the number ", value, " is beyond 2^53, where a scalar could have lost digits: use from_vector");
  }
  if (value != std::floor(value) || value < lowest || value >= limit) fail(op, dtype, " cannot hold the value ", value);
}

void require_probability(const char* op, const char* name, double p) {
  if (!(p >= 0 && p <= 1)) fail(op, name, " must be from 0 to 1, but is ", p);
}

void require_floating(const char* op, const Tensor& x) {
  if (!is_floating(array_of(x, op).dtype()))
    fail(op, "needs a floating tensor, but got ", array_of(x), ": convert it with to()");
}

Array index_array(const char* op, const Tensor& index) {
  const Array& array = array_of(index, op);
  if (is_floating(array.dtype()) || array.dtype() == DType::boolean) {
    fail(op, "indices must be integers, but got ", array, ": make them with DType::i64");
  }
  return convert(array, DType::i64);
}

}  // namespace mantissa::detail
