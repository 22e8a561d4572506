// Rounds to a format in tiles that fit the cache and hold whole blocks. A tile is loaded, transformed, measured and
// rounded before the next one is touched.
#include <mutex>
#include <numeric>

#include "random_bits.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {
namespace {

template <class S>
class RoundingTiles {
 public:
  RoundingTiles(const kind::Round& op, const Call& call)
      : op_(op), x_(*call.in[op.x]), result_(*call.out[op.result]), key_(call.in[op.key]), step_(call.out[op.step]) {
    // Blocks that end with their rows might as well lie in one long row.
    if (op.hadamard_axis == 0 && op.block_rows == 1 && columns_ % op.block_columns == 0) {
      batch_ = rows_ = given_rows_ = 1;
      columns_ = given_columns_ = x_.numel();
    }
    auto unit = [&](int64_t size, int axis) { return std::lcm(size, op.hadamard_axis == axis ? hadamard_size : 1); };
    height_ = smaller(rows_, unit(op.block_rows, 1));
    const int64_t wanted = height_ == 1 ? block : height_ <= 32 ? 128 : 64;
    width_ = smaller(columns_, round_up(wanted, unit(op.block_columns, 2)));
    pitch_ = round_up(width_, lanes<S>) + lanes<S>;
  }

  void run() const {
    const S amax = op_.needs_amax() ? amax_of_all() : 0;
    const S factor = op_.factor_for(amax);
    if (step_) *step_->data<float>() = static_cast<float>(1 / factor);
    for_each_tile([&](const Tile& tile) {
      S *const amaxes = row(tile, height_), *const scales = row(tile, height_ + 1);
      const V same = op_.is_one_block ? op_.scale_for(V::all(amax), V::all(factor)) : 1.0;
      for (int64_t j = 0; !op_.has_blocks() && j < tile.width; j += lanes<S>) same.store(scales + j);
      for (int64_t top = 0; top < tile.height; top += op_.block_rows) {
        const int64_t bottom = smaller(tile.height, top + op_.block_rows);
        if (op_.has_blocks()) find_scales(tile, top, bottom, factor, amaxes, scales);
        for (int64_t i = top; i < bottom; ++i) round_row(tile, i, factor, scales);
      }
    });
  }

 private:
  using V = Vec<S>;

  struct Tile {
    int64_t matrix, top, left, height, width;
    S* values;  // rows of `pitch_`, in whole vectors, and two more for working
  };
  S* row(const Tile& tile, int64_t i) const { return tile.values + i * pitch_; }

  template <class Visit>
  void for_each_tile(const Visit& visit) const {
    const int64_t down = ceil_div(rows_, height_), across = ceil_div(columns_, width_);
    parallel_for(batch_ * down * across, 4 * height_ * width_, [&](int64_t begin, int64_t end) {
      const Scratch room((height_ + 2) * pitch_ * sizeof(S));
      for (int64_t task = begin; task < end; ++task) {
        const int64_t top = task / across % down * height_, left = task % across * width_;
        const Tile tile{
            task / across / down, top, left, smaller(height_, rows_ - top), smaller(width_, columns_ - left),
            room.as<S>()};
        load(tile);
        if (op_.hadamard_axis == 1) transform_columns(tile);
        if (op_.hadamard_axis == 2) transform_rows(tile);
        visit(tile);
      }
    });
  }

  void load(const Tile& tile) const {
    for (int64_t i = 0; i < tile.height; ++i) {
      const int64_t given = tile.top + i < given_rows_ ? smaller(tile.width, given_columns_ - tile.left) : 0;
      for (int64_t j = given / lanes<S> * lanes<S>; j < tile.width; j += lanes<S>) V(0.0).store(row(tile, i) + j);
      const int64_t first = (tile.matrix * given_rows_ + tile.top + i) * given_columns_ + tile.left;
      if (given > 0) load_run(x_.dtype(), x_.data<char>() + first * size_of(x_.dtype()), 1, given, row(tile, i));
    }
  }

  void transform_columns(const Tile& tile) const {
    for (int64_t top = 0; top < tile.height; top += hadamard_size) {
      for (int64_t j = 0; j < tile.width; j += lanes<S>) {
        S* const corner = row(tile, top) + j;
        const int64_t pitch = pitch_;
        V values[hadamard_size];
        MANTISSA_UNROLL
        for (int i = 0; i < hadamard_size; ++i) values[i] = V::load(corner + i * pitch);
        apply_hadamard(values);
        MANTISSA_UNROLL
        for (int i = 0; i < hadamard_size; ++i) values[i].store(corner + i * pitch);
      }
    }
  }

  void transform_rows(const Tile& tile) const {
    for (int64_t i = 0; i < tile.height; ++i) {
      for (int64_t j = 0; j < tile.width; j += hadamard_size)
        apply_hadamard(*reinterpret_cast<S(*)[hadamard_size]>(row(tile, i) + j));
    }
  }

  S amax_of_all() const {
    std::mutex mutex;
    V all = 0.0;
    for_each_tile([&](const Tile& tile) {
      V amax = 0.0;
      for (int64_t i = 0; i < tile.height; ++i) {
        for (int64_t j = 0; j < tile.width; j += lanes<S>) amax = with_magnitude(amax, V::load(row(tile, i) + j));
      }
      const std::lock_guard lock(mutex);
      all = with_magnitude(all, amax);
    });
    return largest_lane(all);
  }

  /// Writes the scale of each column, for a band of blocks.
  void find_scales(const Tile& tile, int64_t top, int64_t bottom, S factor, S* amaxes, S* scales) const {
    const kind::Round op = op_;  // stores cannot change a copy, so its numbers stay in registers
    const int64_t size = op.block_columns, width = tile.width, pitch = pitch_;
    const S* const first = row(tile, top);
    const bool is_whole_vectors = size % lanes<S> == 0;
    for (int64_t j = 0, count = 0; j < width; ++count) {  // the amax of a vector of columns, or of a whole block
      V amax = 0.0;
      for (const int64_t end = smaller(width, j + (is_whole_vectors ? size : 1)); j < end; j += lanes<S>) {
        for (int64_t i = 0; i < bottom - top; ++i) amax = with_magnitude(amax, V::load(first + i * pitch + j));
      }
      is_whole_vectors ? void(amaxes[count] = largest_lane(amax)) : amax.store(amaxes + count * lanes<S>);
    }
    const int64_t blocks = ceil_div(width, size);
    for (int64_t b = 0; !is_whole_vectors && size > 1 && b < blocks; ++b) {
      V amax = 0.0;
      for (int64_t j = b * size; j < smaller(width, (b + 1) * size); ++j)
        amax = with_magnitude(amax, V::all(amaxes[j]));
      amaxes[b] = amax.v[0];
    }

    for (int64_t b = 0; b < blocks; b += lanes<S>)
      op.scale_for(V::load(amaxes + b), V::all(factor)).store((size > 1 ? amaxes : scales) + b);
    for (int64_t b = 0; size > 1 && b < blocks; ++b) {
      for (int64_t j = b * size; j < smaller(width, (b + 1) * size); j += lanes<S>) V::all(amaxes[b]).store(scales + j);
    }
  }

  void round_row(const Tile& tile, int64_t i, S tensor_factor, const S* scales) const {
    const int64_t first = (tile.matrix * rows_ + tile.top + i) * columns_ + tile.left;
    for (int64_t done = 0; done < tile.width; done += block) {
      const int64_t count = smaller(block, tile.width - done);
      Fractions fractions;
      if (key_) fractions.draw(*key_->data<std::uint64_t>(), first + done, count);
      round_run(row(tile, i) + done, scales + done, count, tensor_factor, key_ ? &fractions : nullptr);
    }
    store_run<S>(result_.dtype(), result_.data<char>() + first * size_of(result_.dtype()), 1, tile.width, row(tile, i));
  }

  void round_run(S* values, const S* scales, int64_t count, S tensor_factor, const Fractions* fractions) const {
    const kind::Round op = op_;
    const V factor = V::all(tensor_factor);
    const bool divides = op.tensor_target > 0 && !step_;
    for (int64_t j = 0; j < count; j += lanes<S>) {
      const V scale = V::load(scales + j);
      V y = op.scaled(V::load(values + j), factor, scale);
      if (!op.only_scales) y = op.code_for(y, fractions ? fractions->at<S>(j) : 0.0) * scale;
      (divides && !op.only_scales ? y / factor : y).store(values + j);
    }
  }

  const kind::Round& op_;
  const Array &x_, &result_;
  const Array *key_, *step_;
  int64_t batch_ = x_.shape()[0], rows_ = result_.shape()[1], columns_ = result_.shape()[2];
  int64_t given_rows_ = x_.shape()[1], given_columns_ = x_.shape()[2];  // before any padding
  int64_t height_ = 0, width_ = 0, pitch_ = 0;                          // of a whole tile
};

}  // namespace

void run(const kind::Round& op, const Call& call) {
  with_float_type(call.compute, [&]<class S>(S) { RoundingTiles<S>(op, call).run(); });
}

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
