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

template <class E, int size>
__device__ __forceinline__ bool is_aligned(const void* data, int64_t offset) {
  return (reinterpret_cast<std::uintptr_t>(data) + offset * sizeof(E)) % alignof(Stored<E, size>) == 0;
}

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
  __device__ bool is_dense(int64_t /*start*/, int64_t /*count*/) const { return true; }
};

inline Flat flat(const Array* array) { return array ? Flat{array->data<char>(), array->dtype()} : Flat{}; }

template <class S, class View>
__device__ __forceinline__ S load(const View& view, int64_t index) {
  return load_one<S>(view.dtype, view.data, view.offset_of(index));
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

/// The pack from element `start` on. Those from `end` on are `pad`.
template <class S, class View>
__device__ __forceinline__ Pack<S> load_pack(const View& view, int64_t start, int64_t end, S pad = S{}) {
  constexpr int size = Pack<S>::size;
  Pack<S> pack;
  if (start + size <= end && view.is_dense(start, size)) {
    const int64_t offset = view.offset_of(start);
    const bool done = with_fast_type<S>(view.dtype, [&](auto type) {
      using E = decltype(type);
      if (!is_aligned<E, size>(view.data, offset)) return false;
      const auto stored = *reinterpret_cast<const Stored<E, size>*>(view.data + offset * sizeof(E));
      for (int i = 0; i < size; ++i) pack.at[i] = static_cast<S>(stored.at[i]);
      return true;
    });
    if (done) return pack;
  }
#pragma unroll
  for (int i = 0; i < size; ++i) pack.at[i] = start + i < end ? load<S>(view, start + i) : pad;
  return pack;
}

template <class S, class View>
__device__ __forceinline__ void store_pack(const View& view, int64_t start, int64_t end, const Pack<S>& pack) {
  constexpr int size = Pack<S>::size;
  if (start + size <= end && view.is_dense(start, size)) {
    const int64_t offset = view.offset_of(start);
    const bool done = with_fast_type<S>(view.dtype, [&](auto type) {
      using E = decltype(type);
      if (!is_aligned<E, size>(view.data, offset)) return false;
      Stored<E, size> stored;
      for (int i = 0; i < size; ++i) stored.at[i] = narrowed<E>(pack.at[i]);
      *reinterpret_cast<Stored<E, size>*>(view.data + offset * sizeof(E)) = stored;
      return true;
    });
    if (done) return;
  }
#pragma unroll
  for (int i = 0; i < size; ++i) {
    if (start + i < end) store(view, start + i, pack.at[i]);
  }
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
