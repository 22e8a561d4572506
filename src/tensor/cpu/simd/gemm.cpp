// The matrix product, for every dtype and layout. Each thread takes a rectangle of the result and works alone:
// it packs a block of B that fits its L2 cache, and runs all its rows of A past that block, one tile at a time.
// An element's terms are added in an order that depends on the depth alone, so the split never changes a bit.
#include <numeric>

#include "gemm_pack.h"
#include "gemm_tile.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {
namespace {

constexpr int64_t b_block_bytes = vector_bytes == 64 ? 512 * 1024 : 256 * 1024;  // half of a typical L2 cache
constexpr int64_t deepest_pass_bytes = vector_bytes == 64 ? 4096 : 2048;         // of one line of a block
constexpr int64_t most_rows = 171 * tile_rows;                                   // these two bound the working memory
constexpr int64_t most_columns = 2048;

/// Rows [row, row + rows) and columns [column, column + columns) of one matrix in the batch.
struct Rectangle {
  int64_t matrix, row, rows, column, columns;
};

template <class S, bool pairs>
class Product {
 public:
  explicit Product(const Call& call) : call_(call) {}

  void run(const Rectangle& r) const {
    const int64_t width = round_up(r.columns, lanes<S>);
    const Operand<S, pairs> a = operand(*call_.in[0], r.matrix, 1, 2).from(r.row, 0);
    const Operand<S, pairs> b = operand(*call_.in[1], r.matrix, 2, 1).from(r.column, 0);
    const int64_t a_stride = round_up(pass_, lanes<S>) | lanes<S>;  // an odd number of vectors spreads over the cache
    const int64_t b_columns = b_block_bytes / static_cast<int64_t>(sizeof(S)) / pass_ / panel * panel;

    const Scratch packed_b(pass_ * smaller(b_columns, round_up(r.columns, panel)) * sizeof(S));
    const Scratch bias(call_.in[2] ? width * sizeof(S) : 0);
    const Scratch packed_a(a.is_words() ? 0 : r.rows * a_stride * sizeof(S));
    const Scratch partial(words_ > pass_ ? r.rows * width * sizeof(S) : 0);  // sums between passes, never rounded
    if (call_.in[2]) Stream(*call_.in[2]).load(r.column, r.columns, bias.as<S>(), S{});

    for (int64_t word = 0; word == 0 || word < words_; word += pass_) {
      Pass pass{.depth = smaller(pass_, words_ - word), .b = packed_b.as<S>(), .partial_stride = width};
      if (a.is_words()) {
        pass.a = reinterpret_cast<const S*>(a.from(0, word).data);
        pass.a_stride = a.line_stride / a.per_word;
      } else {
        a.from(0, word).pack(true, r.rows, pass.depth,
                             [to = packed_a.as<S>(), a_stride](int64_t i, int64_t k) { return to + i * a_stride + k; });
        pass.a = packed_a.as<S>();
        pass.a_stride = a_stride;
      }
      for (int64_t j = 0; j < r.columns; j += b_columns) {
        const int64_t columns = smaller(b_columns, r.columns - j);
        b.from(j, word).pack(false, pass.depth, columns,
                             [to = packed_b.as<S>(), depth = pass.depth](int64_t k, int64_t c) {
                               return to + (c / panel * depth + k) * panel + c % panel;
                             });
        pass.add = word > 0 ? partial.as<S>() + j : call_.in[2] ? bias.as<S>() + j : nullptr;
        pass.add_stride = word > 0 ? width : 0;
        pass.partial = word + pass_ < words_ ? partial.as<S>() + j : nullptr;
        run_tiles(pass, {r.matrix, r.row, r.rows, r.column + j, columns});
      }
    }
  }

 private:
  static constexpr int64_t panel = tile_columns<S>;

  /// One stretch of the depth, for one packed block of B.
  struct Pass {
    int64_t depth = 0;
    const S* a = nullptr;
    int64_t a_stride = 0;
    const S* b = nullptr;
    const S* add = nullptr;  // the bias in the first pass, and the sums so far in later ones
    int64_t add_stride = 0;
    S* partial = nullptr;  // where the sums go, unless this is the last pass
    int64_t partial_stride = 0;
  };

  Operand<S, pairs> operand(const Array& array, int64_t matrix, std::size_t line_axis, std::size_t depth_axis) const {
    const Shape& strides = array.strides();
    return {array.data<char>() + matrix * strides[0] * size_of(array.dtype()),
            array.dtype(),
            strides[line_axis],
            strides[depth_axis],
            array.shape()[depth_axis],
            static_cast<ProductOp>(call_.op) == ProductOp::tf32};
  }

  void run_tiles(const Pass& pass, const Rectangle& r) const {
    const Array& result = *call_.out[0];
    const DType dtype = result.dtype();
    const int64_t size = size_of(dtype);
    const int64_t n = result.shape()[2];
    char* corner = result.data<char>() + ((r.matrix * result.shape()[1] + r.row) * n + r.column) * size;
    alignas(64) S staged[tile_rows * panel];

    for (int64_t i = 0; i < r.rows; i += tile_rows) {
      const int64_t rows = smaller<int64_t>(tile_rows, r.rows - i);
      for (int64_t j = 0; j < r.columns; j += panel) {
        const int64_t columns = smaller(panel, r.columns - j);
        char* to = corner + (i * n + j) * size;
        Tile<S> tile{.depth = pass.depth,
                     .a = pass.a + i * pass.a_stride,
                     .a_stride = pass.a_stride,
                     .b = pass.b + j * pass.depth,
                     .scale = scale_,
                     .add = pass.add ? pass.add + i * pass.add_stride + j : nullptr,
                     .add_stride = pass.add_stride,
                     .out = staged,
                     .out_stride = panel};
        if (pass.partial) {
          tile.out = pass.partial + i * pass.partial_stride + j;
          tile.out_stride = pass.partial_stride;
        } else if (dtype == dtype_of<S> && columns % lanes<S> == 0) {
          tile.out = reinterpret_cast<S*>(to);
          tile.out_stride = n;
        }
        tile_function<S, pairs>(rows, ceil_div(columns, lanes<S>))(tile);
        if (tile.out != staged) continue;
        for (int64_t row = 0; row < rows; ++row)
          store_run(dtype, to + row * n * size, 1, columns, staged + row * panel);
      }
    }
  }

  /// The depth is cut into equal passes of whole vectors.
  static int64_t pass_length(int64_t words) {
    constexpr auto deepest = static_cast<int64_t>(deepest_pass_bytes / sizeof(S));
    return words <= deepest ? words + (words == 0) : round_up(ceil_div(words, ceil_div(words, deepest)), lanes<S>);
  }

  const Call& call_;
  S scale_ = call_.in[3] ? *call_.in[3]->data<float>() : 1;
  int64_t words_ = ceil_div(call_.in[0]->shape()[2], Operand<S, pairs>::per_word);
  int64_t pass_ = pass_length(words_);
};

/// Cuts each matrix into a grid of rectangles, enough for all threads, such that the least is packed twice.
template <class S, bool pairs>
void multiply(const Call& call) {
  const Shape& shape = call.out[0]->shape();
  const int64_t batch = shape[0];
  const int64_t m = shape[1];
  const int64_t n = shape[2];
  const int64_t work = call.out[0]->numel() * (call.in[0]->shape()[2] + 16) / 16;
  const int64_t threads = threads_for(work);
  const int64_t parts = batch >= 4 * threads ? 1 : threads / std::gcd(batch, threads);

  int64_t height = m;
  int64_t width = n;
  for (int64_t down = 1, least = INT64_MAX; parts > 1 && down <= parts; ++down) {
    const int64_t rows = smaller(m, round_up<int64_t>(ceil_div(m, down), tile_rows));
    const int64_t columns = smaller(n, round_up(ceil_div(n, parts / down), lanes<S>));
    const int64_t cost = rows * round_up(columns, lanes<S>) + 8 * rows + 16 * columns;  // arithmetic, then packing
    if (cost < least) {
      least = cost;
      height = rows;
      width = columns;
    }
  }

  const Product<S, pairs> product(call);
  const int64_t across = ceil_div(n, width);
  const int64_t per_matrix = ceil_div(m, height) * across;
  parallel_for(batch * per_matrix, work / (batch * per_matrix), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t top = task % per_matrix / across * height;
      const int64_t left = task % across * width;
      const int64_t bottom = smaller(m, top + height);
      const int64_t right = smaller(n, left + width);
      for (int64_t i = top; i < bottom; i += most_rows) {
        for (int64_t j = left; j < right; j += most_columns) {
          product.run({task / per_matrix, i, smaller(most_rows, bottom - i), j, smaller(most_columns, right - j)});
        }
      }
    }
  });
}

}  // namespace

void run_matmul(const Call& call) {
  if (call.out[0]->numel() == 0) return;
#ifdef __AVX512F__
  const bool fits_bf16 = call.in[0]->dtype() == DType::bf16 || size_of(call.in[0]->dtype()) == 1;  // as all FP8 does
  if (fits_bf16 && uses_bf16_dot_product()) return multiply<float, true>(call);
#endif
  with_float_type(call.compute, [&]<class S>(S) { multiply<S, false>(call); });
}

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
