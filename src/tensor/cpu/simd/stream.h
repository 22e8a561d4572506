// A Stream shows any array (strided, broadcast, of any dtype) as a flat sequence of the compute type S. Kernels take it
// in blocks that fit the L1 cache, so their arithmetic only ever sees whole vectors of float, double or int64_t.
#pragma once

#include "../../element.h"
#include "../runtime.h"
#include "vec.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {

/// The elements that a kernel takes at a time.
constexpr int64_t block = 512;

/// Converts `count` elements that lie `stride` apart.
template <class S>
void load_run(DType dtype, const void* from, int64_t stride, int64_t count, S* to);
template <class S>
void store_run(DType dtype, void* to, int64_t stride, int64_t count, const S* from);

class Stream {
 public:
  Stream() = default;
  explicit Stream(const Array& array) : Stream(array, array.shape()) {}
  /// `array` broadcast to `shape`.
  Stream(const Array& array, const Shape& shape) : data_(array.data<char>()), dtype_(array.dtype()) {
    if (array.is_contiguous() && array.shape() == shape) {
      sizes_[0] = array.numel();
      strides_[0] = 1;
    } else {
      merge_axes(array, shape, 0);
    }
  }
  /// `array` with its last `moved` axes put first.
  Stream(const Array& array, std::size_t moved) : data_(array.data<char>()), dtype_(array.dtype()) {
    merge_axes(array, array.shape(), moved);
  }

  /// Where elements [start, start + count) can be used in place as whole vectors of S, or else `buffer`.
  template <class S>
  S* place(int64_t start, int64_t count, S* buffer) const {
    if (dtype_ != dtype_of<S> || strides_[0] != 1 || count % lanes<S> != 0) return buffer;
    if (rank_ == 1) return reinterpret_cast<S*>(data_) + start;
    return start % sizes_[0] + count <= sizes_[0] ? reinterpret_cast<S*>(data_) + offset_of(start) : buffer;
  }

  /// The elements, in place or in `buffer`, with the last vector filled up with `pad`.
  template <class S>
  S* read(int64_t start, int64_t count, S* buffer, S pad = 1) const {
    S* values = place(start, count, buffer);
    if (values == buffer) load(start, count, buffer, pad);
    return values;
  }

  /// Stores values that were computed at `place(start, count, buffer)`.
  template <class S>
  void write(int64_t start, int64_t count, const S* values, const S* buffer) const {
    if (values == buffer) store(start, count, values);
  }

  template <class S>
  void load(int64_t start, int64_t count, S* to, S pad) const;
  template <class S>
  void store(int64_t start, int64_t count, const S* from) const;

  template <class S>
  S get(int64_t index) const {
    return load_element<S>(dtype_, data_, offset_of(index));
  }
  template <class S>
  void set(int64_t index, S value) const {
    store_element(dtype_, data_, offset_of(index), value);
  }

 private:
  void merge_axes(const Array& array, const Shape& shape, std::size_t moved);

  int64_t offset_of(int64_t index) const {
    int64_t offset = 0;
    for (int axis = 0; axis + 1 < rank_; index /= sizes_[axis++]) offset += index % sizes_[axis] * strides_[axis];
    return offset + index * strides_[rank_ - 1];
  }

  template <class Run>
  void for_each_run(int64_t start, int64_t count, const Run& run) const;

  char* data_ = nullptr;
  DType dtype_{};
  int rank_ = 1;
  // Innermost axis first, with neighbours merged wherever one stride describes both.
  int64_t sizes_[Shape::max_rank];
  int64_t strides_[Shape::max_rank];
};

/// One block of working space.
template <class S>
struct alignas(64) Buffer {
  S values[block];
  operator S*() { return values; }
};

// One kernel for each vectorised Kind.
void run_map(const Call& call);
void run_reduce(const Call& call);
void run_matmul(const Call& call);
void run_rows(const Call& call);
void run_update(const Call& call);
void run_rescale(const Call& call);

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
