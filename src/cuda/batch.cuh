// Many tensors in one launch. Each is cut into chunks, and a block finds its chunk's tensor in the kernel's argument.
#pragma once

#include "../tensor/kernels.h"
#include "pack.cuh"

namespace mantissa::detail::cuda {

constexpr int64_t chunk_size = 8192;

template <class Item, int capacity>
struct Batch {
  int count = 0;
  int64_t first_chunk[capacity + 1] = {};
  int64_t sizes[capacity] = {};
  Item items[capacity] = {};

  struct Chunk {
    const Item& item;
    int64_t start, end;
  };

  bool is_full() const { return count == capacity; }
  __host__ __device__ int64_t chunks() const { return first_chunk[count]; }
  /// A block that suits the largest tensor.
  int threads() const {
    int64_t largest = 0;
    for (int i = 0; i < count; ++i) largest = sizes[i] > largest ? sizes[i] : largest;
    return block_for(ceil_div<int64_t>(largest, 8));
  }

  void add(const Item& item, int64_t size) {
    items[count] = item;
    sizes[count] = size;
    first_chunk[count + 1] = first_chunk[count] + ceil_div(size, chunk_size);
    ++count;
  }

  __device__ Chunk find(int64_t chunk) const {
    int i = 0;
    while (first_chunk[i + 1] <= chunk) ++i;
    const int64_t start = (chunk - first_chunk[i]) * chunk_size;
    return {items[i], start, smaller(sizes[i], start + chunk_size)};
  }
};

/// Gives batched kernels contiguous arrays. The rare one that is not gets a copy, which `write_back` returns.
class Flattener {
 public:
  Flat operator()(const Array* array, bool written) {
    if (!array) return {};
    const Array flat = contiguous(*array);
    if (!array->is_contiguous()) copies_.push_back({written ? array : nullptr, flat});
    return {flat.data<char>(), flat.dtype()};
  }

  void write_back() const {
    for (const auto& [original, copy] : copies_) {
      if (original) copy_into(*original, copy);
    }
  }

 private:
  std::vector<std::pair<const Array*, Array>> copies_;
};

}  // namespace mantissa::detail::cuda
