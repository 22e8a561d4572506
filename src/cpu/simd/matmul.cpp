// The matrix product, for every dtype and layout. Each thread takes a rectangle of the result and works alone:
// it packs a block of B that fits its L2 cache, and runs all its rows of A past that block, one tile at a time.
// An element's terms are added in an order that depends on the depth alone, so the split never changes a bit.
#include <numeric>
#include <optional>
#include <utility>

#include "gemm.h"
#include "gemm_few_rows.h"
#include "map.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {
namespace {

constexpr int64_t b_block_bytes = vector_bytes == 64 ? 512 * 1024 : 256 * 1024;  // half of a typical L2 cache
constexpr int64_t most_rows = 11 * 96;                                           // these two bound the working memory
constexpr int64_t most_columns = 2048;
constexpr std::size_t most_unpacked_bytes = 48 * 1024;

/// Rows [row, row + rows) and columns [column, column + columns) of a product.
Product part_of(Product p, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  p.m = rows;
  p.n = columns;
  p.a = p.a.from(row, 0);
  p.b = p.b.from(0, column);
  p.out = p.out.from(row, column);
  if (p.bias.data) p.bias = p.bias.from(0, column);
  p.packed_b.first += column;
  return p;
}

/// One thread's work on a product of at most `most_rows` by `most_columns`.
template <class Tiles>
class Rectangle {
 public:
  using S = typename Tiles::S;

  explicit Rectangle(const Product& product) : p_(product) {}

  void run() const {
    const int64_t width = round_up(p_.n, lanes<S>);
    const auto &a = packing_.a, &b = packing_.b;
    const int64_t room = packing_.room(pass_);
    const int64_t a_stride = round_up(room, lanes<S>) | lanes<S>;  // an odd number of vectors spreads over the cache
    // The tile reads an operand where it is, if that needs no conversion and its strides keep it in the cache.
    auto is_near = [&](const auto& x) {
      return !Tiles::pairs && x.is_native() && x.depth * x.depth_stride * sizeof(S) <= most_unpacked_bytes;
    };
    // A tile takes few words from each row of a transposed A, so there it is enough that those rows are short.
    const bool has_short_rows = !Tiles::pairs && a.is_native() && a.depth_stride * sizeof(S) <= 512;
    // A tile unit reads whole tiles, and wants rows that are an odd number of cache lines apart, as packed ones are.
    const bool is_like_packed = a.is_words() && p_.m % Tiles::height == 0 && words_ % Tiles::step == 0 &&
                                a.line_stride * size_of(a.dtype) % 128 == 64 &&
                                bit_cast<std::uintptr_t>(a.data) % 64 == 0;
    const bool packs_a = Tiles::step > 1 ? !is_like_packed : !a.is_words() && !is_near(a) && !has_short_rows;
    const bool is_b_ready = p_.packed_b.data || (is_near(b) && b.line_stride == 1 && p_.n == width);
    const bool has_few_rows = !is_b_ready && Tiles::step == 1 && p_.m <= few_rows;
    const bool packs_b = !is_b_ready && !has_few_rows;
    const int64_t b_columns = has_few_rows ? p_.n : quotient(b_block_bytes / sizeof(S) / panel, room) * panel;

    const Scratch packed_b(packs_b ? room * smaller(b_columns, round_up(p_.n, panel)) * sizeof(S) : 0);
    const Scratch packed_a(packs_a ? round_up(p_.m, Tiles::height) * a_stride * sizeof(S) : 0);
    const Scratch made(has_few_rows ? p_.m * round_up(p_.n, panel) * sizeof(S) : 0);
    const Scratch bias(p_.bias.data ? width * sizeof(S) : 0);
    if (p_.bias.dtype == dtype_of<S> && p_.bias.data && p_.bias.column_stride == 1) {
      copy_padded(static_cast<const S*>(p_.bias.data), p_.n, bias.as<S>(), S{0});
    } else if (p_.bias.data) {
      Vec<S>(0.0).store(bias.as<S>() + width - lanes<S>);
      load_run(p_.bias.dtype, p_.bias.data, p_.bias.column_stride, p_.n, bias.as<S>());
    }
    std::optional<Chain<S>> chain;
    if (p_.call && p_.call->then) chain.emplace(p_.call->then);
    // Sums between passes are never rounded. They stay in the result if that can hold them.
    const Scratch between(words_ > pass_ && !in_place_ ? p_.m * width * sizeof(S) : 0);
    S* sums = in_place_ ? reinterpret_cast<S*>(out_) : between.as<S>();

    for (int64_t word = 0; word == 0 || word < words_; word += pass_) {
      const int64_t depth = smaller(pass_, words_ - word);
      Pass pass{.depth = depth,
                .a = packed_a.as<S>(),
                .a_stride = a_stride,
                .b = packed_b.as<S>(),
                .b_column_step = packing_.room(depth),
                .sums_stride = in_place_ ? p_.out.row_stride : width};
      if (packs_a) {
        packing_.pack_a(word, p_.m, packed_a.as<S>(), a_stride);
      } else {
        pass.a = reinterpret_cast<const S*>(a.from(0, word).data);
        pass.a_stride = a.line_stride / a.per_word;
        pass.a_step = a.depth_stride;
      }
      for (int64_t j = 0; j < p_.n; j += b_columns) {
        const int64_t columns = smaller(b_columns, p_.n - j);
        if (packs_b) {
          packing_.pack_b(word, j, columns, packed_b.as<S>());
        } else if (has_few_rows) {
          pass.made = made.as<S>();
          FewRows<S, Tiles::pairs>{pass.a, pass.a_stride, pass.a_step,  b.from(0, word),
                                   depth,  p_.n,          made.as<S>(), round_up(p_.n, panel)}
              .run(p_.m);
        } else if (p_.packed_b.data) {
          pass.b = static_cast<const S*>(p_.packed_b.data) + packing_.offset_in(p_.packed_b, word, j);
        } else {
          pass.b = reinterpret_cast<const S*>(b.from(j, word).data);
          pass.b_stride = b.depth_stride;
          pass.b_column_step = 1;
        }
        const bool continues = word > 0 || p_.accumulates;
        pass.add = continues ? sums + j : p_.bias.data ? bias.as<S>() + j : nullptr;
        pass.add_stride = continues ? pass.sums_stride : 0;
        pass.sums = in_place_ || word + pass_ < words_ ? sums + j : nullptr;
        run_tiles(pass, j, columns, chain && word + pass_ >= words_ ? &*chain : nullptr);
      }
    }
  }

 private:
  static constexpr int64_t panel = Tiles::panel;

  /// One stretch of the depth, for one packed block of B.
  struct Pass {
    int64_t depth = 0;
    const S* a = nullptr;
    int64_t a_stride = 0, a_step = 1;
    const S* b = nullptr;
    int64_t b_stride = panel, b_column_step = 0;  // the panel of column j starts j steps on
    const S* made = nullptr;                      // or else the sums of a b themselves
    const S* add = nullptr;                       // the bias in the first pass, and the sums so far in later ones
    int64_t add_stride = 0;
    S* sums = nullptr;  // where they go, unless they are to be rounded into the result
    int64_t sums_stride = 0;
  };

  void run_tiles(const Pass& pass, int64_t first, int64_t count, const Chain<S>* chain) const {
    const DType dtype = p_.out.dtype;
    const int64_t size = size_of(dtype);
    const int64_t stride = p_.out.row_stride;
    const bool is_far = p_.m * stride * size > b_block_bytes;
    alignas(64) S staged[Tiles::height * panel];

    for (int64_t i = 0, chained = 0; i < p_.m; i += Tiles::height) {
      const int64_t rows = smaller(Tiles::height, p_.m - i);
      for (int64_t j = 0; j < count; j += panel) {
        const int64_t columns = smaller(panel, count - j);
        char* to = out_ + (i * stride + first + j) * size;
        Tile<S> tile{.depth = pass.depth,
                     .a = pass.a + i * pass.a_stride,
                     .a_stride = pass.a_stride,
                     .a_step = pass.a_step,
                     .b = pass.made ? nullptr : pass.b + j * pass.b_column_step,
                     .b_stride = pass.b_stride,
                     .scale = static_cast<S>(p_.scale),
                     .add = pass.add ? pass.add + i * pass.add_stride + j : nullptr,
                     .add_stride = pass.add_stride,
                     .out = staged,
                     .out_stride = panel};
        if (pass.sums) {
          tile.out = pass.sums + i * pass.sums_stride + j;
          tile.out_stride = pass.sums_stride;
        } else if (dtype == dtype_of<S>) {
          tile.out = reinterpret_cast<S*>(to);
          tile.out_stride = stride;
          tile.spare = round_up(columns, lanes<S>) - columns;
        }
        for (int64_t row = 0; is_far && row < rows; ++row) {  // by the end of the tile, its results have a place
          prefetch(tile.out + row * tile.out_stride, sizeof(S) * panel);
        }
        const int64_t vectors = ceil_div(columns, lanes<S>);
        pass.made ? finish_tile(tile, pass.made + j, round_up(count, panel), rows, vectors)
                  : Tiles::multiply(tile, rows, vectors);
        if (tile.out != staged) continue;
        for (int64_t row = 0; row < rows; ++row) {
          store_run(dtype, to + row * stride * size, 1, columns, staged + row * panel);
        }
      }
      // The chain takes finished rows while they are in the L1 cache, but enough at a time to be worth the call.
      if (!chain || (i + rows < p_.m && (i + rows - chained) * count < block)) continue;
      const int64_t origin = quotient(out_ - p_.call->out[0]->template data<char>(), size) + first;
      for (const int64_t step = count == stride ? i + rows - chained : 1; chained < i + rows; chained += step) {
        chain->run(origin + chained * stride, step * count);
      }
    }
  }

  const Product& p_;
  char* out_ = static_cast<char*>(const_cast<void*>(p_.out.data));
  bool in_place_ = p_.padded || (p_.out.dtype == dtype_of<S> && p_.n % lanes<S> == 0);
  Packing<Tiles> packing_{p_};
  int64_t words_ = packing_.words, pass_ = packing_.pass;
};

bool fits_bf16(DType dtype) { return dtype == DType::bf16 || size_of(dtype) == 1; }  // as all FP8 does

/// Calls `use` with the tiles for a product. They depend on neither its rows nor its columns, which threads share out.
template <class Use>
void with_tiles(const Product& p, const Use& use) {
  if (fits_bf16(p.a.dtype) && p.k >= 2 * TileUnit::step && tile_unit()) return use(MatrixTiles{});
#ifdef __AVX512F__
  if (fits_bf16(p.a.dtype) && uses_bf16_dot_product()) return use(VectorTiles<float, true>{});
#endif
  with_float_type(compute_type(p.a.dtype), [&]<class S>(S) { use(VectorTiles<S, false>{}); });
}

void run_rectangle(const Product& p) {
  with_tiles(p, [&]<class Tiles>(Tiles) {
    if constexpr (Tiles::step > 1) tile_unit()->acquire();
    Rectangle<Tiles>(p).run();
    if constexpr (Tiles::step > 1) tile_unit()->release();
  });
}

/// `count` products of one size, whose matrices are these many elements apart.
struct Batch {
  int64_t count = 1, a = 0, b = 0, out = 0;
};

/// Cuts each product into a grid of rectangles, enough for all threads, such that the least is packed twice.
void multiply_all(const Product& p, const Batch& batch) {
  if (batch.count == 0 || p.m == 0 || p.n == 0) return;
  const int64_t work = batch.count * (p.m < few_rows ? few_rows : p.m) * p.n * (p.k + 16) / 16;
  const int64_t threads = threads_for(work);
  if (threads == 1 && batch.count == 1 && p.m <= most_rows && p.n <= most_columns) return run_rectangle(p);
  const int64_t parts = batch.count >= 4 * threads ? 1 : threads / std::gcd(batch.count, threads);

  int64_t tile_height = 0, vector = 0;
  with_tiles(p, [&]<class Tiles>(Tiles) {
    tile_height = Tiles::height;
    vector = p.packed_b.data ? Tiles::panel : lanes<typename Tiles::S>;
  });
  int64_t height = p.m;
  int64_t width = p.n;
  for (int64_t down = 1, least = INT64_MAX; parts > 1 && down <= parts; ++down) {
    const int64_t rows = smaller(p.m, round_up(ceil_div(p.m, down), tile_height));
    const int64_t columns = smaller(p.n, round_up(ceil_div(p.n, parts / down), vector));
    const int64_t cost = rows * round_up(columns, vector) + 8 * rows + 16 * columns;  // arithmetic, then packing
    if (cost < least) {
      least = cost;
      height = rows;
      width = columns;
    }
  }

  const int64_t across = ceil_div(p.n, width);
  const int64_t per_matrix = ceil_div(p.m, height) * across;
  parallel_for(batch.count * per_matrix, work / (batch.count * per_matrix), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      auto moved = [&](const Matrix& first, int64_t step) {
        return static_cast<const char*>(first.data) + task / per_matrix * step * size_of(first.dtype);
      };
      Product one = p;
      one.a.data = moved(p.a, batch.a);
      one.b.data = moved(p.b, batch.b);
      one.out.data = moved(p.out, batch.out);
      const int64_t top = task % per_matrix / across * height;
      const int64_t left = task % across * width;
      const int64_t bottom = smaller(p.m, top + height);
      const int64_t right = smaller(p.n, left + width);
      for (int64_t i = top; i < bottom; i += most_rows) {
        for (int64_t j = left; j < right; j += most_columns) {
          run_rectangle(part_of(one, i, smaller(most_rows, bottom - i), j, smaller(most_columns, right - j)));
        }
      }
    }
  });
}

}  // namespace

void multiply(const Product& product) { multiply_all(product, {}); }

int64_t packed_bytes(const Product& product) {
  int64_t bytes = 0;
  with_tiles(product, [&]<class Tiles>(Tiles) {
    const Packing<Tiles> packing(product);
    bytes = packing.room(packing.words) * round_up(product.n, Tiles::panel) * sizeof(typename Tiles::S);
  });
  return round_up<int64_t>(bytes, 64);
}

PackedMatrix pack(const Product& product, void* room) {
  const PackedMatrix whole{room, product.n};
  with_tiles(product, [&]<class Tiles>(Tiles) {
    const Packing<Tiles> packing(product);
    parallel_for(ceil_div(product.n, Tiles::panel), product.k * Tiles::panel, [&](int64_t begin, int64_t end) {
      const int64_t first = begin * Tiles::panel, columns = smaller(product.n, end * Tiles::panel) - first;
      for (int64_t word = 0; word < packing.words; word += packing.pass)
        packing.pack_b(word, first, columns,
                       static_cast<typename Tiles::S*>(room) + packing.offset_in(whole, word, first));
    });
  });
  return whole;
}

DType word_dtype(DType dtype) {
  return fits_bf16(dtype) && (uses_bf16_dot_product() || tile_unit()) ? DType::bf16 : compute_type(dtype);
}

void run(const kind::Matmul& op, const Call& call) {
  auto first_of = [](const Array& all) { return Matrix{all.data(), all.dtype(), all.strides()[1], all.strides()[2]}; };
  const Array& a = *call.in[op.a];
  const Array& b = *call.in[op.b];
  const Array& out = *call.out[op.result];
  const Array* bias = call.in[op.bias];
  const Shape& shape = out.shape();
  Product product{
      .m = shape[1],
      .n = shape[2],
      .k = a.shape()[2],
      .a = first_of(a),
      .b = first_of(b),
      .out = {out.data(), out.dtype(), shape[2]},
      .tf32 = op.op == ProductOp::tf32,
      .scale = call.in[op.a_step] ? *call.in[op.a_step]->data<float>() * *call.in[op.b_step]->data<float>() : 1,
      .bias = bias ? Matrix{bias->data(), bias->dtype(), 0, bias->strides()[0]} : Matrix{},
      .call = &call};
  Batch batch{shape[0], a.strides()[0], b.strides()[0], shape[1] * shape[2]};
  if (product.n == 1) {  // one column would fill one lane of each vector, so it is made as a row: (a b)' = b' a'
    std::swap(product.m, product.n);
    product.a = std::exchange(product.b, product.a.transposed()).transposed();
    std::swap(batch.a, batch.b);
    product.out.row_stride = product.n;
    product.bias.column_stride = 0;
  }
  multiply_all(product, batch);
}

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
