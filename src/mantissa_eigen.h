// Tensors and Eigen's matrices, both ways. This header is optional, and uses your own Eigen.
#pragma once

#include <Eigen/Core>

#include "mantissa.h"

namespace mantissa {

/// A tensor in the memory of an Eigen matrix, array, map or block, which must outlive it. A vector gives one axis.
template <class Dense>
Tensor wrap_eigen(Dense&& dense) {
  using Plain = std::remove_cvref_t<Dense>;
  static_assert(Plain::Flags & Eigen::DirectAccessBit, "an expression has no memory to share: copy it with from_eigen");
  static_assert(std::is_lvalue_reference_v<Dense> || !std::is_base_of_v<Eigen::PlainObjectBase<Plain>, Plain>,
                "a temporary matrix would be gone before the tensor: copy it with from_eigen");
  if constexpr (Plain::IsVectorAtCompileTime) {
    return from_blob(dense.data(), {dense.size()}, {.strides = {dense.innerStride()}});
  } else {
    return from_blob(dense.data(), {dense.rows(), dense.cols()}, {.strides = {dense.rowStride(), dense.colStride()}});
  }
}

/// A copy of any dense Eigen expression.
template <class Derived>
Tensor from_eigen(const Eigen::DenseBase<Derived>& expression) {
  typename Derived::PlainObject values = expression;
  return clone(wrap_eigen(values));
}

template <class T>
using EigenMap = Eigen::Map<Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic>, Eigen::Unaligned,
                            Eigen::Stride<Eigen::Dynamic, Eigen::Dynamic>>;

/// A CPU tensor of up to two axes as an Eigen matrix in its own memory, as long as `data_ptr` is good. One axis gives a
/// column.
template <class T>
EigenMap<T> as_eigen(const Tensor& tensor) {
  if (tensor.dim() > 2 || tensor.device().is_cuda()) {
    throw Error("as_eigen: needs at most two axes on the cpu, but got " + to_string(tensor.shape()) + " on " +
                to_string(tensor.device()));
  }
  auto of_axis = [&](const Shape& each, std::int64_t axis) { return axis < tensor.dim() ? each[axis] : 1; };
  return {tensor.data_ptr<T>(), of_axis(tensor.shape(), 0), of_axis(tensor.shape(), 1),
          Eigen::Stride<Eigen::Dynamic, Eigen::Dynamic>(of_axis(tensor.strides(), 1), of_axis(tensor.strides(), 0))};
}

}  // namespace mantissa
