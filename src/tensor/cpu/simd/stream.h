// A Stream shows any array (strided, broadcast, of any dtype) as a flat sequence of the compute type S. Kernels take it
// in blocks that fit the L1 cache, so their arithmetic only ever sees whole vectors of float, double or int64_t.
#pragma once

#include "../../layout.h"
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

class Stream : public Layout {
 public:
  using Layout::Layout;
  explicit Stream(const Layout& layout) : Layout(layout) {}

  /// Where elements [start, start + count) can be used in place as whole vectors of S, or else `buffer`.
  template <class S>
  S* place(int64_t start, int64_t count, S* buffer) const {
    const bool usable = dtype == dtype_of<S> && count % lanes<S> == 0 && is_dense(start, count);
    return usable ? reinterpret_cast<S*>(data) + offset_of(start) : buffer;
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

 private:
  template <class Run>
  void for_each_run(int64_t start, int64_t count, const Run& run) const;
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
void run_convolve(const Call& call);
void run_pool(const Call& call);
void run_normalize(const Call& call);
void run_attend(const Call& call);
void run_rows(const Call& call);
void run_update(const Call& call);
void run_rescale(const Call& call);
void run_quantize(const Call& call);

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
