// A thread works on a pack of neighbouring elements, so that even 16-bit data moves 16 bytes at a time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "../tensor/layout.h"
#include "kernel.cuh"

namespace mantissa::detail::cuda {

template <class S>
struct Pack {
  static constexpr int size = sizeof(S) == 4 ? 8 : 2;
  S at[size];
};

/// A pack as it lies in memory, in elements of type E.
template <class E, int size>
struct alignas(sizeof(E) * size < 16 ? sizeof(E) * size : 16) Stored {
  E at[size];
};

/// The toolkit's conversions round to nearest even and overflow to inf, like `encode`. Those to FP8 must be told to.
template <class E, class S>
__device__ __forceinline__ E narrowed(S value) {
  E code;
  if constexpr (std::is_same_v<E, __nv_fp8_e4m3> || std::is_same_v<E, __nv_fp8_e5m2>) {
    // Only the saturating form is one instruction, so it takes all but the values that are too large.
    constexpr bool e4m3 = std::is_same_v<E, __nv_fp8_e4m3>;
    const bool in_range = ::fabsf(value) <= (e4m3 ? 448.0F : 57344.0F);
    code.__x = in_range ? __nv_cvt_float_to_fp8(value, __NV_SATFINITE, e4m3 ? __NV_E4M3 : __NV_E5M2)
                        : encode(value, format_of(e4m3 ? DType::f8e4m3 : DType::f8e5m2));
  } else {
    code = static_cast<E>(value);
  }
  return code;
}

/// Calls `move(E{})` with the type of `dtype`'s elements if that has a fast path for S, and returns its answer.
template <class S, class Move>
__device__ __forceinline__ bool with_fast_type(DType dtype, const Move& move) {
  if (dtype == dtype_of<S>) return move(S{});
  if constexpr (std::is_same_v<S, float>) {
    if (dtype == DType::f16) return move(__half{});
    if (dtype == DType::bf16) return move(__nv_bfloat16{});
    if (dtype == DType::f8e4m3) return move(__nv_fp8_e4m3{});
    if (dtype == DType::f8e5m2) return move(__nv_fp8_e5m2{});
  }
  return false;
}

// The general path, for one element of any dtype. It is a call, so that kernels do not hold a copy for every element.
template <class S>
__device__ __noinline__ S load_one(DType dtype, const char* data, int64_t offset) {
  S value{};
  const bool fast = with_fast_type<S>(dtype, [&](auto type) {
    value = static_cast<S>(reinterpret_cast<const decltype(type)*>(data)[offset]);
    return true;
  });
  return fast ? value : load_element<S>(dtype, data, offset);
}

template <class S>
__device__ __noinline__ void store_one(DType dtype, char* data, int64_t offset, S value) {
  const bool fast = with_fast_type<S>(dtype, [&](auto type) {
    reinterpret_cast<decltype(type)*>(data)[offset] = narrowed<decltype(type)>(value);
    return true;
  });
  if (!fast) store_element(dtype, data, offset, value);
}

/// Contiguous elements: a Layout in 16 bytes, for kernels that take many arrays.
struct Flat {
  char* data;
  DType dtype;

  __device__ int64_t offset_of(int64_t index) const { return index; }
  __device__ int64_t step() const { return 1; }
  __device__ int64_t run_from(int64_t /*index*/) const { return INT64_MAX; }
};

inline Flat flat(const Array* array) { return array ? Flat{array->data<char>(), array->dtype()} : Flat{}; }

template <class S, class View>
__device__ __forceinline__ S load(const View& view, int64_t index) {
  const int64_t offset = view.offset_of(index);
  if (view.dtype == dtype_of<S>) return reinterpret_cast<const S*>(view.data)[offset];
  return load_one<S>(view.dtype, view.data, offset);
}

template <class S, class View>
__device__ __forceinline__ void store(const View& view, int64_t index, S value) {
  store_one(view.dtype, view.data, view.offset_of(index), value);
}

template <class S>
__device__ __forceinline__ Pack<S> splat(S value) {
  Pack<S> pack;
  for (S& element : pack.at) element = value;
  return pack;
}

/// The offsets of the pack from element `start` on. Those from `end` on repeat the last, so all are safe to read.
template <int size, class View>
__device__ __forceinline__ void find_offsets(const View& view, int64_t start, int64_t end, int64_t (&offsets)[size]) {
  offsets[0] = view.offset_of(start);
  const int64_t run = view.run_from(start);
#pragma unroll
  for (int i = 1; i < size; ++i) {
    offsets[i] = start + i >= end ? offsets[i - 1] : i < run ? offsets[i - 1] + view.step() : view.offset_of(start + i);
  }
}

/// How a view goes into a call without being put on the stack. A Layout is part of the kernel's argument.
template <class View>
using Passed = std::conditional_t<std::is_same_v<View, Flat>, Flat, const View&>;

// The general path for a pack, which is a call too. It asks for all the elements before it waits for any.
template <class S, class View>
__device__ __noinline__ Pack<S> gather_pack(Passed<View> view, int64_t start, int64_t end, S pad) {
  constexpr int size = Pack<S>::size;
  int64_t offsets[size];
  find_offsets(view, start, end, offsets);
  Pack<S> pack;
  const bool fast = with_fast_type<S>(view.dtype, [&](auto type) {
    for (int i = 0; i < size; ++i)
      pack.at[i] = static_cast<S>(reinterpret_cast<decltype(type)*>(view.data)[offsets[i]]);
    return true;
  });
#pragma unroll
  for (int i = 0; i < size; ++i) {
    if (!fast) pack.at[i] = load_one<S>(view.dtype, view.data, offsets[i]);
    if (start + i >= end) pack.at[i] = pad;
  }
  return pack;
}

template <class S, class View>
__device__ __noinline__ void scatter_pack(Passed<View> view, int64_t start, int64_t end, Pack<S> pack) {
  int64_t offsets[Pack<S>::size];
  find_offsets(view, start, end, offsets);
#pragma unroll
  for (int i = 0; i < Pack<S>::size; ++i) {
    if (start + i < end) store_one(view.dtype, view.data, offsets[i], pack.at[i]);
  }
}

/// Calls `move(stored)` if the pack from `start` on lies in memory as one aligned vector, and says whether it did.
template <class S, class View, class Move>
__device__ __forceinline__ bool with_vector(const View& view, int64_t start, int64_t end, const Move& move) {
  constexpr int size = Pack<S>::size;
  if (start + size > end || view.step() != 1 || view.run_from(start) < size) return false;
  const int64_t offset = view.offset_of(start);
  return with_fast_type<S>(view.dtype, [&](auto type) {
    using Vector = Stored<decltype(type), size>;
    char* address = view.data + offset * sizeof(type);
    if (reinterpret_cast<std::uintptr_t>(address) % alignof(Vector) != 0) return false;
    move(*reinterpret_cast<Vector*>(address));
    return true;
  });
}

/// The pack from element `start` on, which is before `end`. Those from `end` on are `pad`.
template <class S, class View>
__device__ __forceinline__ Pack<S> load_pack(const View& view, int64_t start, int64_t end, S pad = S{}) {
  Pack<S> pack;
  const bool done = with_vector<S>(view, start, end, [&](const auto& memory) {
    const auto stored = memory;
    for (int i = 0; i < Pack<S>::size; ++i) pack.at[i] = static_cast<S>(stored.at[i]);
  });
  return done ? pack : gather_pack<S, View>(view, start, end, pad);
}

template <class S, class View>
__device__ __forceinline__ void store_pack(const View& view, int64_t start, int64_t end, const Pack<S>& pack) {
  const bool done = with_vector<S>(view, start, end, [&](auto& memory) {
    std::remove_reference_t<decltype(memory)> stored;
    for (int i = 0; i < Pack<S>::size; ++i) stored.at[i] = narrowed<std::decay_t<decltype(stored.at[0])>>(pack.at[i]);
    memory = stored;
  });
  if (!done) scatter_pack<S, View>(view, start, end, pack);
}

/// The value that `value` would have after being stored as `dtype`.
template <class S>
__device__ __forceinline__ S rounded_to(DType dtype, S value) {
  with_fast_type<S>(dtype, [&](auto type) {
    value = static_cast<S>(narrowed<decltype(type)>(value));
    return true;
  });
  return value;
}

}  // namespace mantissa::detail::cuda
