// The boundary between ops and back ends. Every kernel is a Call: plain data that says what to compute on what.
// Whatever changes between steps (a rate, a count, a flag) is an operand, never a scalar.
#pragma once

#include <array>
#include <functional>
#include <initializer_list>
#include <span>
#include <vector>

#include "array.h"
#include "window.h"

namespace mantissa::detail {

/// Each kind's operands and scalars are given with its op ids, below. `?` marks an operand that may be null.
/// Those up to `rows` do nothing but write their results, in any floating dtype.
enum class Kind : std::uint8_t {
  map,
  reduce,
  matmul,
  convolve,
  pool,
  normalize,
  attend,
  rows,
  order,
  index,
  random,
  update,
  rescale,
  quantize,
  require,
};

// map: out {result}, in {a?, b?, c?, y?, g?}, which broadcast to the result. A null a, b or c is the scalar with its
// index. The op is a MapOp (elementwise.h). Variant 0 is its value, and variant 1 + i the gradient of input i.

/// out {result, contiguous}, in {x}. `variant` trailing axes of x are reduced. A sum is divided by scalar 0.
enum class ReduceOp : std::uint8_t { sum, max, min, argmax, argmin };

/// out {[B, M, N], contiguous}, in {[B, M, K], [B, K, N], bias [N]?, scale?}: a b scale + bias. The matrices and the
/// bias have one dtype, and there is no scale, unless the op is `fp8`.
enum class ProductOp : std::uint8_t {
  exact,
  tf32,  ///< f32 operands are rounded to 10 mantissa bits
  fp8,   ///< the matrices are E4M3 or E5M2, but not both E5M2; B is 1; the scale is an f32
};

/// A convolution ties together images x [N, C, H, W], filters w [O, C / groups, KH, KW] and results y [N, O, H', W'].
/// Two of them give the third: y itself, or with a gradient in y's place, that of x or of w.
/// out {the one that the op names}, in {x?, w?, y?, bias [O]?}, all contiguous. The variant is a ProductOp.
enum class ConvolveOp : std::uint8_t { x, w, y };

/// Images x are [planes, H, W], and results y and their choices of a tap [planes, H', W']. All are contiguous.
enum class PoolOp : std::uint8_t {
  choose,  ///< out {y, choices}, in {x}: the first largest pixel of each window, or its first NaN
  take,    ///< out {y}, in {x, choices?}: the chosen pixels, or with no choices the means
  spread,  ///< out {x}, in {y, choices?}: the transpose of `take`
};

/// x is read as rows of equal length, one for each of the statistics [2, rows]: means, then variances. Scalar 0 is eps.
/// Variant 0: out {y, statistics}, in {x, weight?, bias?}.
/// Variant 1: out {dx?, sums?}, in {x, weight?, statistics, g}. The sums, [parts, 2, size of the weight], add up over
/// their parts to the gradients of the weight and the bias. Part p has those of rows [p r, p r + r), for the least r.
enum class NormalizeOp : std::uint8_t {
  layer,  ///< a weight for each column
  rms,    ///< likewise, and the mean is taken to be 0
  batch,  ///< a weight for each row, and one part
};

/// q [.., T, D], k [.., S, D], v [.., S, E] and a boolean mask [.., T, S] have equal leading axes. Dropout keeps the
/// weights that `RandomOp::keep` would from the generator state. Scalars: the scale, the rate of dropout, and whether
/// it is causal. The variant is a ProductOp. The last axis of a result lies along memory.
enum class AttendOp : std::uint8_t {
  forward,   ///< out {y}, in {q, k, v, mask?, generator state?}
  backward,  ///< out {dq, dk, dv}, in {q, k, v, mask?, generator state?, g}
};

/// Ops along the last axis. All operands agree on the other axes.
enum class RowOp : std::uint8_t {
  softmax,                 ///< out {y}, in {x}
  log_softmax,             ///< out {y}, in {x}
  softmax_backward,        ///< out {dx}, in {y, g}
  log_softmax_backward,    ///< out {dx}, in {y, g}
  cross_entropy,           ///< out {loss, counted}, in {x, label}; one value a row but for x; scalar 0 is ignored
  cross_entropy_backward,  ///< out {dx}, in {x, label, g}; likewise
  cumsum,                  ///< out {y}, in {x}; from the far end in variant 1
};

/// Ops that order the last axis. Operands are contiguous, and results are i64.
enum class OrderOp : std::uint8_t {
  largest,   ///< out {[.., k]}, in {[.., n]}: the places of the k largest, in order; NaN is largest, ties go by place
  smallest,  ///< likewise
  search,    ///< out {[.., k]}, in {rising [.., n], values [.., k]}: how many entries are at most each value
};

/// The table is [outer, n, inner] and the items [outer, m, inner], both contiguous. The index is i64, of the items'
/// shape, with any strides. An index outside [0, n) is an error.
enum class IndexOp : std::uint8_t {
  gather,       ///< out {items}, in {table, index}
  scatter_add,  ///< out {table}, in {items, index}; both in the compute type; adds in the order of m
};

/// out {result, contiguous; generator state}. See philox.h for the scalars.
enum class RandomOp : std::uint8_t { uniform, normal, integer, keep };

/// out {weight, remainder?, first moment?, second moment?, step count?} for each parameter; in {rate?, apply?} and then
/// each parameter's gradient. A false `apply` makes it do nothing. See update.h for the remainder and the scalars.
enum class UpdateOp : std::uint8_t { sgd, adam, adamw, assign };
constexpr std::size_t update_outputs = 5;

// rescale: in {factor?, gradients...}, out {norm, gradients... if there is a factor}. Multiplies the gradients by the
// f64 factor in place, and gives the f64 L2 norm of what is then stored, which is finite only if all of that is.

// quantize: out {f64 [amax, saturated], codes?}, in {x, scale?, skip?}. Measures x, and with an f32 scale, writes it
// scaled to contiguous FP8 codes (see quantize.h). Scalar 0 is the format's largest value. A true `skip` gives zeros.

// require: in {boolean condition, f64 value?}. A false condition is an error, whose text is the call's message and
// then the value.

inline const Array* if_defined(const Array& array) { return array.defined() ? &array : nullptr; }

/// A borrowed list of operands.
class Operands {
 public:
  Operands() = default;
  Operands(const std::initializer_list<const Array*>& list) : Operands(list.begin(), list.size()) {}
  Operands(const std::vector<const Array*>& list) : Operands(list.data(), list.size()) {}
  Operands(const Array* const* first, std::size_t count) : first_(first), count_(count) {}

  std::size_t size() const { return count_; }
  const Array* operator[](std::size_t i) const { return i < count_ ? first_[i] : nullptr; }
  const Array* const* begin() const { return first_; }
  const Array* const* end() const { return first_ + count_; }

 private:
  const Array* const* first_ = nullptr;
  std::size_t count_ = 0;
};

struct Call {
  const char* name = "";  // the user's op, for errors that only the kernel can find
  Kind kind = Kind::map;
  int op = 0;
  int variant = 0;
  DType compute = DType::f32;  // f32, f64 or i64: operands are widened to it, and results rounded once from it
  Operands out = {};
  Operands in = {};
  std::array<double, 4> scalars = {};
  Window window = {};
  const char* message = "";  // like `name`, a literal, so that a device can report it later

  // A map to run in the same pass as this map, or on the CPU this product, with the same compute type and number of
  // elements. An operand with no memory is a value that one map of the chain passes to the next.
  const Call* then = nullptr;

  MANTISSA_HOST const Array& operand(ConvolveOp which) const {
    return *(op == static_cast<int>(which) ? out[0] : in[static_cast<std::size_t>(which)]);
  }
};

/// The limits of a chain of calls, which let it fit in one kernel's argument.
constexpr std::size_t longest_chain = 8;
constexpr std::size_t most_chain_operands = 16;

/// Kinds of product that not every device has.
enum class Feature : std::uint8_t { none, bf16, tf32, fp8 };

/// Memory and kernels on one device.
class Backend {
 public:
  virtual void* allocate(std::size_t bytes) = 0;
  virtual void release(void* data, std::size_t bytes) noexcept = 0;
  virtual void upload(void* to, const void* host, std::size_t bytes) = 0;
  virtual void download(void* host, const void* from, std::size_t bytes) = 0;
  virtual void run(const Call& call) = 0;

  /// On a GPU, turns calls that have run before into a function that launches them all as one. It runs none of them.
  virtual std::function<void()> capture(std::span<const Call* const> /*calls*/) { return {}; }

  virtual bool has(Feature /*feature*/) const { return true; }
  /// The device, for messages.
  virtual std::string describe() const = 0;

  // A device that runs behind the host cannot throw when a kernel finds an error. It keeps the first one, and
  // `download`, `wait` and `poll` throw it. Until then, `healthy` is false on the device, and no optimizer updates.

  /// A new boolean on the device, or nothing if kernels throw at once.
  virtual Array healthy() { return {}; }
  /// Waits for all kernels so far.
  virtual void wait() {}
  /// Throws an error that has already come back, and otherwise does not wait.
  virtual void poll() {}

 protected:
  ~Backend() = default;  // back ends are never destroyed, because static tensors may outlive them
};

Backend& backend(Device device);
Backend& cpu_backend();
/// Defined in src/cuda, by the back end or by a stub. Throws if the device cannot be used.
Backend& cuda_backend(int index);

/// Runs a call on the device of its operands, or records it, and bumps the versions of its outputs.
void launch(const Call& call);

/// What a call does, such as "cast" or "tanh_backward".
std::string kernel_name(const Call& call);

/// Fails if the array is a temporary of a recording, and so has no values.
void require_memory(const char* op, const Array& array);

[[noreturn]] void fail_devices(const char* op, Device a, Device b);
inline void require_same_device(const char* op, const Array& a, const Array& b) {
  if (a.device() != b.device()) fail_devices(op, a.device(), b.device());
}

/// The error for an index or label outside [0, size).
[[noreturn]] void fail_index(const char* op, std::int64_t index, std::int64_t size);
/// The error of a `require` call.
[[noreturn]] void fail_requirement(const char* op, const char* message, const double* value);

}  // namespace mantissa::detail
