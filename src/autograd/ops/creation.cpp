#include "creation.h"

#include <algorithm>
#include <cmath>

#include "../../tensor/float_mode.h"
#include "../../tensor/generator.h"
#include "../../tensor/kernels.h"
#include "../../tensor/program/recorder.h"
#include "common.h"
#include "ops.h"

namespace mantissa {

using namespace detail;
using std::int64_t;

namespace {

void require_count(const char* op, std::size_t count, const Shape& shape) {
  const int64_t numel = checked_numel(op, shape);
  if (static_cast<int64_t>(count) != numel) fail(op, "the shape ", shape, " holds ", numel, " values, but got ", count);
}

/// Element i is `value(i)`, worked out in double and rounded once.
template <class Value>
Tensor tabulate(const char* op, const Shape& shape, DType dtype, Device device, const Value& value) {
  const DefaultFloatMode mode;
  checked_numel(op, shape);
  return wrap(from_host_code([&] {
    const Array array(shape, dtype, Device::cpu());
    for (int64_t i = 0; i < array.numel(); ++i) {
      const double element = value(i);
      require_storable(op, element, dtype);
      store_element(dtype, array.data(), i, element);
    }
    return transfer(array, device);
  }));
}

Tensor constant(const char* op, const Shape& shape, double value, std::optional<DType> wanted, Device device) {
  const DType dtype = wanted.value_or(default_dtype());
  checked_numel(op, shape);
  require_storable(op, value, dtype);
  return wrap(filled(shape, value, dtype, device));
}

Tensor random_reals(const char* op, RandomOp kind, const Shape& shape, std::optional<DType> wanted, Device device) {
  const DType dtype = wanted.value_or(default_dtype());
  if (!is_floating(dtype)) fail(op, "needs a floating dtype, but got ", dtype, ": use randint for integers");
  checked_numel(op, shape);
  return wrap(draw(kind, shape, dtype, device, 0, 1));
}

double rounded(double value, DType dtype) {
  return dtype == DType::f64 ? value : decode(encode(value, format_of(dtype)), format_of(dtype));
}

/// The value of a floating dtype that comes before the one that `value` rounds to.
double previous(double value, DType dtype) {
  if (dtype == DType::f64) return std::nextafter(value, -HUGE_VAL);
  const FloatFormat format = format_of(dtype);
  const std::uint32_t code = encode(value, format);
  return decode(value > 0 && code > 0 ? code - 1 : (code | format.sign_bit()) + 1, format);
}

}  // namespace

Tensor detail::uniform(const char* op, const Array& like, double low, double high) {
  const DefaultFloatMode mode;
  const DType dtype = like.dtype();
  const double reach = finfo(dtype).max;
  if (std::max(-low, high) > reach || !std::isfinite(high - low))
    fail(op, "the range [", low, ", ", high, ") is too wide for ", dtype);
  Tensor drawn = wrap(draw(RandomOp::uniform, like.shape(), compute_type(dtype), like.device(), low, high));
  if (low == high) return drawn;
  const double first = rounded(low, dtype) >= low ? rounded(low, dtype) : -previous(-low, dtype);
  if (first >= high) fail(op, dtype, " has no value in [", low, ", ", high, ")");
  const Bookkeeping bookkeeping;
  return clamp(drawn, first, std::max(first, previous(high, dtype)));
}

Tensor detail::from_host(const void* values, std::size_t count, const Shape& shape, DType dtype) {
  require_count("from_vector", count, shape);
  return wrap(Array::from_host(values, shape, dtype, Device::cpu()));
}

Tensor tensor(const std::vector<double>& values, const Shape& shape, std::optional<DType> dtype, Device device) {
  require_count("tensor", values.size(), shape);
  return tabulate("tensor", shape, dtype.value_or(default_dtype()), device, [&](int64_t i) { return values[i]; });
}

Tensor tensor(const std::vector<double>& values) { return tensor(values, default_dtype()); }

Tensor from_blob(void* data, const Shape& shape, DType dtype, const BlobOptions& options) {
  const char* op = "from_blob";
  refuse_in_recording(op, "the host's memory being wrapped", "wrap it before the call");
  const int64_t numel = checked_numel(op, shape);
  const Shape strides = options.strides.empty() ? contiguous_strides(shape) : options.strides;
  if (strides.size() != shape.size()) fail(op, "the shape ", shape, " and the strides ", strides, " differ in length");
  double span = 1;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    span += static_cast<double>(strides[i]) * static_cast<double>(std::max<int64_t>(shape[i], 1));
    if (strides[i] < 0 || span > 0x1p60)
      fail(op, "the strides ", strides, " must not be negative, or reach past any memory");
  }
  if (!data && numel > 0) fail(op, "got a null pointer for the shape ", shape);
  if (reinterpret_cast<std::uintptr_t>(data) % size_of(dtype) != 0)
    fail(op, dtype, " needs an address that is a multiple of ", size_of(dtype));
  backend(options.device);  // which checks that there is such a device
  if (numel == 0) return wrap(Array(shape, dtype, options.device));

  const auto storage = std::make_shared<Storage>(data, 0, options.device, nullptr);
  const Array array = Array(storage, dtype).view(shape, strides);
  storage->bytes = array.span() * size_of(dtype);
  storage->lender = backend(options.device).adopt(op, data, storage->bytes, options.owner);
  storage->is_exposed = true;
  return wrap(array);
}

Tensor parameter(const Tensor& values) {
  const Array& array = array_of(values, "parameter");
  if (!is_floating(array.dtype())) fail("parameter", "only floating tensors have gradients, but got ", array);
  const Array copy(array.shape(), derived_dtype(array.dtype()), array.device());
  copy_into(copy, array);
  return wrap(copy).requires_grad_();
}

Tensor full(const Shape& shape, double value, std::optional<DType> dtype, Device device) {
  return constant("full", shape, value, dtype, device);
}
Tensor zeros(const Shape& shape, std::optional<DType> dtype, Device device) {
  return constant("zeros", shape, 0, dtype, device);
}
Tensor ones(const Shape& shape, std::optional<DType> dtype, Device device) {
  return constant("ones", shape, 1, dtype, device);
}
Tensor full_like(const Tensor& other, double value) {
  const Array& array = array_of(other, "full_like");
  return constant("full_like", array.shape(), value, derived_dtype(array.dtype()), array.device());
}
Tensor zeros_like(const Tensor& other) { return full_like(other, 0); }
Tensor ones_like(const Tensor& other) { return full_like(other, 1); }

Tensor arange(const Operand& start, const Operand& end, const Operand& step, std::optional<DType> dtype,
              Device device) {
  bool integers = true;
  for (const Operand* operand : {&start, &end, &step}) {
    if (Access::tensor(*operand)) fail("arange", "takes numbers, not tensors: use item()");
    integers &= Access::is_integer(*operand);
  }
  const double first = Access::value(start);
  const double stride = Access::value(step);
  const double stop = Access::value(end);
  double count = std::ceil((stop - first) / stride);
  if (!std::isfinite(stride) || !(count >= 0 && count < 0x1p56)) {
    fail("arange", "cannot go from ", first, " to ", stop, " in steps of ", stride);
  }
  const double way = stride > 0 ? 1 : -1;
  // (1.3 - 1) / 0.1 is a little over 3. A last element that differs from the end only by such rounding is the end.
  const double noise = std::min(0x1p-51 * std::max(std::abs(first), std::abs(stop)), 1e-3 * std::abs(stride));
  if (count > 1 && way * (stop - (first + (count - 1) * stride)) <= noise) --count;

  const DType type = dtype.value_or(integers ? DType::i64 : default_dtype());
  const double excluded = is_floating(type) ? rounded(stop, type) : stop;
  auto element = [&](int64_t i) {
    const double exact = first + static_cast<double>(i) * stride;
    if (!is_floating(type)) return exact;
    const double nearest = rounded(exact, type);
    if (!std::isfinite(nearest)) fail("arange", type, " cannot hold the value ", exact);
    return nearest == excluded && nearest != exact ? way * previous(way * stop, type) : exact;
  };
  // Whole numbers reach a narrow dtype through a cast, so that Watch sees them merge.
  const bool is_cast =
      first == std::floor(first) && stride == std::floor(stride) && is_floating(type) && size_of(type) < 4;
  return tabulate("arange", {static_cast<int64_t>(count)}, is_cast ? DType::f64 : type, device, element).to(type);
}
Tensor arange(const Operand& start, const Operand& end, DType dtype, Device device) {
  return arange(start, end, 1, dtype, device);
}
Tensor arange(const Operand& end, std::optional<DType> dtype, Device device) {
  return arange(0, end, 1, dtype, device);
}

Tensor linspace(double start, double end, int64_t steps, std::optional<DType> dtype, Device device) {
  if (steps < 0) fail("linspace", "the number of steps must not be negative, but is ", steps);
  // Each half of the distance is finite, even where the whole is not.
  const double parts = std::isfinite(end - start) ? 1 : 2;
  const double gap = steps > 2 ? (end / parts - start / parts) / static_cast<double>(steps - 1) * parts : 0;
  return tabulate("linspace", {steps}, dtype.value_or(default_dtype()), device, [&](int64_t i) {
    // Each half counts from its own end, so that both ends are exact.
    return 2 * i < steps ? start + static_cast<double>(i) * gap : end - static_cast<double>(steps - 1 - i) * gap;
  });
}

Tensor eye(int64_t n, std::optional<DType> dtype, Device device) {
  Tensor result = constant("eye", {n, n}, 0, dtype, device);
  fill(array_of(result).view({n}, {n + 1}), 1);
  return result;
}

void manual_seed(std::uint64_t seed) { seed_generator(seed); }

Tensor rand(const Shape& shape, std::optional<DType> dtype, Device device) {
  return random_reals("rand", RandomOp::uniform, shape, dtype, device);
}

Tensor randn(const Shape& shape, std::optional<DType> dtype, Device device) {
  return random_reals("randn", RandomOp::normal, shape, dtype, device);
}

Tensor rand_like(const Tensor& other) {
  const Array& like = array_of(other, "rand_like");
  return random_reals("rand_like", RandomOp::uniform, like.shape(), derived_dtype(like.dtype()), like.device());
}

Tensor randn_like(const Tensor& other) {
  const Array& like = array_of(other, "randn_like");
  return random_reals("randn_like", RandomOp::normal, like.shape(), derived_dtype(like.dtype()), like.device());
}

Tensor randint(int64_t low, int64_t high, const Shape& shape, DType dtype, Device device) {
  constexpr int64_t exact = int64_t{1} << 53;
  if (low >= high) fail("randint", "the range [", low, ", ", high, ") is empty");
  if (low < -exact || high > exact) fail("randint", "the range [", low, ", ", high, ") goes beyond 2^53");
  const auto first = static_cast<double>(low);
  const auto end = static_cast<double>(high);
  require_storable("randint", first, dtype);
  require_storable("randint", end - 1, dtype);
  if (is_floating(dtype) && std::max(-first, end - 1) > 2 / finfo(dtype).eps) {
    fail("randint", dtype, " cannot hold every integer in [", low, ", ", high, ")");
  }
  checked_numel("randint", shape);
  return wrap(draw(RandomOp::integer, shape, dtype, device, first, end));
}

Tensor randperm(int64_t n, Device device) {
  if (n < 0) fail("randperm", "n must not be negative, but is ", n);
  return wrap(order(OrderOp::smallest, array_of(rand({n}, DType::f64, device)), n));
}

Tensor multinomial(const Tensor& weights, int64_t count, bool replacement) {
  const Array& array = array_of(weights, "multinomial");
  if (array.rank() == 0 || array.shape().back() == 0) fail("multinomial", "needs rows of weights, but got ", array);
  if (count < 0) fail("multinomial", "the count must not be negative, but is ", count);
  if (!replacement && count > array.shape().back() && recorder())
    fail("multinomial", "cannot draw ", count, " without replacement from the rows of ", array);
  const Bookkeeping bookkeeping;
  const Tensor w = weights.to(DType::f64);
  const Shape shape = with_size(w.shape(), array.rank() - 1, count);
  if (w.numel() == 0) return zeros(shape, DType::i64, w.device());

  const Tensor invalid = w < 0 || !isfinite(w);
  const Tensor least_invalid = min(where(invalid, w, INFINITY));
  const Tensor fewest = min(sum(w > 0, -1)).to(DType::f64);
  const Tensor are_enough = fewest >= (replacement ? 1 : count);
  if (!recorder() && any(invalid).item() == 0 && are_enough.item() == 0) {  // the host can say more than a kernel
    fail("multinomial", "cannot draw ", count, replacement ? "" : " without replacement", " from a row with ",
         fewest.item(), " positive weights");
  }
  require("multinomial", array_of(!any(invalid)), "weights must be finite and not negative, but one is ",
          &array_of(least_invalid));
  require("multinomial", array_of(are_enough), "a row has too few positive weights to draw from: ", &array_of(fewest));
  if (!recorder()) synchronize(w.device());

  if (replacement) {  // find uniform numbers in the distribution function
    const Tensor bounds = cumsum(w / max(w, -1, true), -1);
    const Tensor points = rand(shape, DType::f64, w.device()) * slice(bounds, -1, -1);
    return wrap(order(OrderOp::search, array_of(bounds), count, &array_of(points)));
  }
  // Race exponential clocks whose rates are the weights: the first `count` to ring are the draw.
  const Tensor times = log(-log1p(-rand(w.shape(), DType::f64, w.device()))) - log(w);
  return wrap(order(OrderOp::smallest, array_of(times), count));
}

}  // namespace mantissa
