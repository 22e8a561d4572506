// A Stream shows any array (strided, broadcast, of any dtype) as a flat sequence of the compute type S. Kernels take it
// in blocks that fit the L1 cache, so their arithmetic only ever sees whole vectors of float, double or int64_t.
#pragma once

#include "../../tensor/layout.h"
#include "../runtime.h"
#include "vec.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {

/// The elements that a kernel takes at a time.
constexpr int64_t block = 512;

/// Converts `count` elements that lie `stride` apart. These hold a loop for every dtype, so a kernel that inlines all
/// its other calls must not get copies of them.
template <class S>
[[gnu::noinline]] void load_run(DType dtype, const void* from, int64_t stride, int64_t count, S* to);
template <class S>
[[gnu::noinline]] void store_run(DType dtype, void* to, int64_t stride, int64_t count, const S* from);

class Stream : public Layout {
 public:
  using Layout::Layout;
  explicit Stream(const Layout& layout) : Layout(layout) {}

  /// Values in working memory.
  template <class S>
  static Stream over(S* values, int64_t count) {
    Stream stream;
    stream.data = reinterpret_cast<char*>(values);
    stream.dtype = dtype_of<S>;
    stream.sizes[0] = count;
    stream.strides[0] = 1;
    return stream;
  }

  /// Where elements [start, start + count) lie side by side as S, or else null.
  template <class S>
  MANTISSA_SHARED S* dense(int64_t start, int64_t count) const {
    return dtype == dtype_of<S> && is_dense(start, count) ? reinterpret_cast<S*>(data) + offset_of(start) : nullptr;
  }

  /// Where they can be used in place as whole vectors of S, or else `buffer`.
  template <class S>
  MANTISSA_SHARED S* place(int64_t start, int64_t count, S* buffer) const {
    S* values = count % lanes<S> == 0 ? dense<S>(start, count) : nullptr;
    return values ? values : buffer;
  }

  /// The elements, in place or in `buffer`, with the last vector filled up with `pad`.
  template <class S>
  MANTISSA_SHARED S* read(int64_t start, int64_t count, S* buffer, S pad = 1) const {
    S* values = dense<S>(start, count);
    if (values && count % lanes<S> == 0) return values;
    values ? copy_padded(values, count, buffer, pad) : load(start, count, buffer, pad);
    return buffer;
  }

  /// Stores values that were computed at `place(start, count, buffer)`.
  template <class S>
  MANTISSA_SHARED void write(int64_t start, int64_t count, const S* values, const S* buffer) const {
    if (values != buffer) return;
    S* to = dense<S>(start, count);
    to ? copy_unpadded(values, count, to) : store(start, count, values);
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

/// Rounds at most a block of values, in whole vectors, as storing them as `dtype` would: in place, or else into `to`.
template <class S>
MANTISSA_SHARED void round_run(DType dtype, int64_t count, S* values, S* to = nullptr) {
  if (dtype == dtype_of<S> && !to) return;
  Buffer<S> codes;
  store_run<S>(dtype, codes, 1, round_up(count, lanes<S>), values);
  load_run<S>(dtype, codes, 1, round_up(count, lanes<S>), to ? to : values);
}

// The vectorised kernels, one for each kind of call.
void run(const kind::Map& op, const Call& call);
void run(const kind::Reduce& op, const Call& call);
void run(const kind::Matmul& op, const Call& call);
void run(const kind::Convolve& op, const Call& call);
void run(const kind::ChannelSums& op, const Call& call);
void run(const kind::Pool& op, const Call& call);
void run(const kind::BatchNorm& op, const Call& call);
void run(const kind::BatchNormBackward& op, const Call& call);
void run(const kind::Normalize& op, const Call& call);
void run(const kind::NormalizeBackward& op, const Call& call);
void run(const kind::Attention& op, const Call& call);
void run(const kind::Softmax& op, const Call& call);
void run(const kind::SoftmaxBackward& op, const Call& call);
void run(const kind::CrossEntropy& op, const Call& call);
void run(const kind::CrossEntropyBackward& op, const Call& call);
void run(const kind::Cumsum& op, const Call& call);
void run(const kind::Random& op, const Call& call);
void run(const kind::Update& op, const Call& call);
void run(const kind::Rescale& op, const Call& call);
void run(const kind::Quantize& op, const Call& call);
void run(const kind::UpdateScales& op, const Call& call);
void run(const kind::Round& op, const Call& call);
using cpu::run;

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
