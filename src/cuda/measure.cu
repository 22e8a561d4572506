// Passes that scale tensors and measure them at once: unscaling with the norm of all gradients, and quantising with the
// amax. Each block leaves what it found, and one more block joins those.
#include "../tensor/quantize.h"
#include "../tensor/update.h"
#include "batch.cuh"
#include "number.cuh"

namespace mantissa::detail::cuda {
namespace {

template <class T>
__device__ T merge_block(const T& value) {
  return reduce_block(value, [](T a, const T& b) {
    a.merge(b);
    return a;
  });
}

template <class T>
struct Join {
  const T* partials;
  int64_t count;
  double* result;
};

template <class T>
__global__ void __launch_bounds__(full_block, 2) join(MANTISSA_ARGUMENT Join<T> j) {
  T total;
  for (int64_t i = threadIdx.x; i < j.count; i += blockDim.x) total.merge(j.partials[i]);
  total = merge_block(total);
  if (threadIdx.x != 0) return;
  if constexpr (std::is_same_v<T, SquareSum<double>>) {
    *j.result = total.norm();
  } else {
    *reinterpret_cast<T*>(j.result) = total;
  }
}

template <class T>
void launch_join(Context& gpu, const Array& partials, int64_t count, const Array& result) {
  launch_blocks(gpu, join<T>, 1, block_for(count), Join<T>{partials.data<T>(), count, result.data<double>()},
                reduction_bytes);
}

struct Rescale {
  const double* factor;
  SquareSum<double>* partials;  // one for each chunk
  Batch<Flat, 120> batch;
};

template <class S>
__device__ __forceinline__ SquareSum<double> rescale_chunk(const Flat& array, double factor, int64_t start,
                                                           int64_t end) {
  SquareSum<double> sum;
  for (start += threadIdx.x * Pack<S>::size; start < end; start += blockDim.x * Pack<S>::size) {
    Pack<S> pack = load_pack<S>(array, start, end);
    if (factor != 1) {
#pragma unroll
      for (S& value : pack.at) value = rounded_to(array.dtype, value * static_cast<S>(factor));
      store_pack(array, start, end, pack);
    }
#pragma unroll
    for (const double value : pack.at) {
      if constexpr (std::is_same_v<S, float>) {
        sum.plain += value * value;  // which cannot overflow, so the scaled sum only has to share an inf or a NaN
      } else {
        sum.add(value);
      }
    }
  }
  if constexpr (std::is_same_v<S, float>) sum.scaled = sum.plain * 0x1p-600 * 0x1p-600;
  return sum;
}

__global__ void __launch_bounds__(full_block, 2) rescale_chunks(MANTISSA_ARGUMENT Rescale r) {
  const double factor = r.factor ? *r.factor : 1;
  for (int64_t index = blockIdx.x; index < r.batch.chunks(); index += gridDim.x) {
    const auto chunk = r.batch.find(index);
    const auto sum =
        merge_block(chunk.item.dtype == DType::f64 ? rescale_chunk<double>(chunk.item, factor, chunk.start, chunk.end)
                                                   : rescale_chunk<float>(chunk.item, factor, chunk.start, chunk.end));
    if (threadIdx.x == 0) r.partials[index] = sum;
  }
}

struct Quantize {
  Layout x;
  Flat codes;
  const float* scale;
  const std::uint8_t* skip;
  double limit;
  int64_t count;
  Range<double>* partials;  // one for each chunk
};

__global__ void __launch_bounds__(full_block, 2) quantize_chunks(MANTISSA_ARGUMENT Quantize q) {
  using N = Num<float>;
  const N scale = q.scale ? N::of(*q.scale) : 1.0;
  for (int64_t chunk = blockIdx.x; chunk * chunk_size < q.count; chunk += gridDim.x) {
    const int64_t end = q.skip && *q.skip != 0 ? 0 : smaller(q.count, (chunk + 1) * chunk_size);
    Range<N> range;
    for (int64_t start = chunk * chunk_size + threadIdx.x * 8; start < end; start += blockDim.x * 8) {
      Pack<float> pack = load_pack<float>(q.x, start, end);
#pragma unroll
      for (float& value : pack.at) value = range.fit(N::of(value), scale, q.limit).v;
      if (q.codes.data) store_pack(q.codes, start, end, pack);
    }
    const Range<float> found = merge_block(Range<float>{range.amax.v, range.saturated.v});
    if (threadIdx.x == 0) q.partials[chunk] = {found.amax, found.saturated};
  }
}

}  // namespace

void run_rescale(Context& gpu, const Call& call) {
  int64_t chunks = 0;
  for (std::size_t i = 1; i < call.in.size(); ++i) chunks += ceil_div(call.in[i]->numel(), chunk_size);
  const Array partials = gpu.scratch<SquareSum<double>>(chunks);

  Flattener flattener;
  Rescale r{call.in[0] ? call.in[0]->data<double>() : nullptr, partials.data<SquareSum<double>>(), {}};
  for (std::size_t i = 1; i < call.in.size(); ++i) {
    r.batch.add(flattener(call.in[i], r.factor != nullptr), call.in[i]->numel());
    if (!r.batch.is_full() && i + 1 < call.in.size()) continue;
    launch_blocks(gpu, rescale_chunks, r.batch.chunks(), r.batch.threads(), r, reduction_bytes);
    r.partials += r.batch.chunks();
    r.batch.count = 0;
  }
  flattener.write_back();
  launch_join<SquareSum<double>>(gpu, partials, chunks, *call.out[0]);
}

void run_quantize(Context& gpu, const Call& call) {
  const Array& x = *call.in[0];
  const int64_t chunks = ceil_div(x.numel(), chunk_size);
  const Array partials = gpu.scratch<Range<double>>(chunks);
  const Quantize q{Layout(x),
                   flat(call.out[1]),
                   call.in[1] ? call.in[1]->data<float>() : nullptr,
                   call.in[2] ? call.in[2]->data<std::uint8_t>() : nullptr,
                   call.scalars[0],
                   x.numel(),
                   partials.data<Range<double>>()};
  launch_blocks(gpu, quantize_chunks, chunks, block_for(ceil_div<int64_t>(x.numel(), 8)), q, reduction_bytes);
  launch_join<Range<double>>(gpu, partials, chunks, *call.out[0]);
}

}  // namespace mantissa::detail::cuda
