// Puts any product into a form that cuBLASLt takes, and a large one into a form that it runs fast (see padding.h).
//
// cuBLASLt is column-major, and a row-major matrix read that way is its transpose. So Y = X W is asked for as Y' = W'
// X': the operands swap places, and nothing is copied.
#include <algorithm>

#include "../tensor/kernels.h"
#include "../tensor/message.h"
#include "../tensor/padding.h"
#include "products.h"
#include "transpose.h"

namespace mantissa::detail::cuda {
namespace {

constexpr int64_t largest_batch = 65535;  // cuBLASLt's kernels put the batch on an axis of the grid that stops there

cudaDataType_t type_of(DType dtype) {
  switch (dtype) {
    case DType::f64: return CUDA_R_64F;
    case DType::f16: return CUDA_R_16F;
    case DType::bf16: return CUDA_R_16BF;
    case DType::f8e4m3: return CUDA_R_8F_E4M3;
    case DType::f8e5m2: return CUDA_R_8F_E5M2;
    default: return CUDA_R_32F;
  }
}

/// The transposes of a [batch, rows, columns] array, one of whose axes lies along memory.
Matrix as_matrix(const Array& array) {
  const Shape& shape = array.shape();
  const Shape& strides = array.strides();
  const std::size_t inner = axis_along_memory(array).value();
  const std::size_t outer = 3 - inner;
  // The stride of an axis of size 1 means nothing, but cuBLASLt still checks it.
  const int64_t leading = shape[outer] == 1 ? shape[inner] : strides[outer];
  const int64_t batch_stride = shape[0] == 1 ? 0 : strides[0];
  const auto bits =
      reinterpret_cast<std::uintptr_t>(array.data()) | (leading | batch_stride) * size_of(array.dtype()) | 256;
  return {type_of(array.dtype()),
          inner == 1,
          shape[inner],
          shape[outer],
          leading,
          batch_stride,
          static_cast<std::uint32_t>(bits & -bits)};
}

/// `array` at an address that is aligned for anything, so that one plan suits every bias.
Array aligned(const Array& array, DType dtype) {
  const Array converted = convert(array, dtype);
  const bool is_aligned = reinterpret_cast<std::uintptr_t>(converted.data()) % 256 == 0;
  return converted.is_contiguous() && is_aligned ? converted : clone(converted);
}

/// A contiguous copy of [batch, lines, length] matrices, padded with zeros to `shape`.
Array padded_copy(Context& gpu, const Array& lines, const Shape& shape) {
  if (shape[0] > 1 && lines.strides()[0] == 0)  // a matrix that the whole batch shares is copied once
    return padded_copy(gpu, lines.sliced(0, 0, 1), with_size(shape, 0, 1)).expanded(shape);
  Array copy(shape, lines.dtype(), gpu.device());
  if (run_repitch(gpu, copy, lines)) return copy;
  if (shape != lines.shape()) fill(copy, 0);
  copy_into(copy.sliced(1, 0, lines.shape()[1]).sliced(2, 0, lines.shape()[2]), lines);
  return copy;
}

/// [batch, lines, length] matrices as matrices of `shape` with aligned lines, if they can be that where they lie, and
/// otherwise nothing. If they have padding, it takes the place of a copy's, and so must lie exactly as that would:
/// cuBLASLt then sees one problem in an eager step and a compiled one, and gives the same bits.
Array in_place(const Array& lines, const Shape& shape, bool has_padding) {
  if (axis_along_memory(lines) != 2 || as_matrix(lines).alignment < 16) return {};
  if (!has_padding) return shape == lines.shape() ? lines : Array();
  const Array whole = lines.view(shape, lines.strides());
  const Array distinct = lines.strides()[0] == 0 ? whole.sliced(0, 0, 1) : whole;
  return shape[1] == lines.shape()[1] && distinct.is_contiguous() ? whole : Array();
}

/// An operand of a padded product, with its axis `inner` along memory.
Array padded_operand(Context& gpu, const Array& given, const Shape& shape, std::size_t inner, std::size_t depth,
                     bool has_padding) {
  const Array lines = given.transposed(inner, 2);
  const Shape wanted{shape[0], shape[3 - inner], shape[inner]};
  const Array whole = in_place(lines, wanted, has_padding);
  if (!whole.defined()) return padded_copy(gpu, lines, wanted).transposed(inner, 2);

  // Padding along the depth enters every sum, and may hold NaN. Any other reaches only the padding of the result.
  const int64_t length = lines.shape()[2];
  if (inner == depth && length < wanted[2])
    run_repitch(gpu, whole.sliced(2, length, wanted[2] - length), whole.sliced(2, 0, 0));
  return whole.transposed(inner, 2);
}

/// What the codes of an FP8 operand are worth, laid out for cuBLASLt.
struct Steps {
  Array values = {};
  Scales scales = Scales::tensor;
};

/// From steps [blocks of lines, blocks of depth]. cuBLASLt wants those of vectors with the lines along memory, and
/// those of squares with the depth along memory, in rows that are a multiple of 4 long.
Steps block_steps(Context& gpu, const Array& steps, int64_t lines, int64_t padded_lines) {
  const bool are_vectors = steps.shape()[0] == lines;
  const Array rows = are_vectors ? steps.transposed(0, 1) : steps;
  const Shape shape{1, rows.shape()[0], are_vectors ? padded_lines : round_up<int64_t>(rows.shape()[1], 4)};
  const Array batch = rows.view({1, rows.shape()[0], rows.shape()[1]}, {0, rows.strides()[0], rows.strides()[1]});
  return {aligned(batch.shape() == shape ? batch : padded_copy(gpu, batch, shape), DType::f32),
          are_vectors ? Scales::vectors : Scales::squares};
}

struct Product {
  Context& gpu;
  ProductOp op;
  Array a, b;
  bool is_padded = false;
  Steps a_steps = {}, b_steps = {};

  /// Tries to write the product to `out`, whose dtype cuBLASLt must offer for these operands.
  bool into(const Array& out, const Array* bias) const {
    const cublasComputeType_t compute = a.dtype() == DType::f64 ? CUBLAS_COMPUTE_64F
                                        : op == ProductOp::tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                                : CUBLAS_COMPUTE_32F;
    Array fused = bias ? aligned(*bias, out.dtype()) : Array();
    if (bias && bias->numel() < out.shape()[2])
      fused = padded_copy(gpu, fused.reshaped({1, 1, bias->numel()}), {1, 1, out.shape()[2]});
    for (int64_t first = 0; first < out.shape()[0]; first += largest_batch) {
      const int64_t count = std::min(largest_batch, out.shape()[0] - first);
      const Array parts[] = {b.sliced(0, first, count), a.sliced(0, first, count), out.sliced(0, first, count)};
      const Problem problem{compute,
                            as_matrix(parts[0]),
                            as_matrix(parts[1]),
                            as_matrix(parts[2]),
                            static_cast<std::int32_t>(count),
                            bias != nullptr,
                            a_steps.values.defined(),
                            b_steps.scales,
                            a_steps.scales};
      const Pointers pointers{parts[0].data(),
                              parts[1].data(),
                              parts[2].data(),
                              bias ? fused.data() : nullptr,
                              data_if<void>(&b_steps.values),
                              data_if<void>(&a_steps.values)};
      if (!gpu.products().run(problem, pointers)) return false;
    }
    return true;
  }

  /// The same, for a result that may lack the product's padding or its alignment.
  bool into_unpadded(const Array& out, const Array* bias, bool has_padding) const {
    const Array whole = is_padded ? in_place(out, shape(), has_padding) : out;
    if (whole.defined()) return into(whole, bias);
    const Array padded(shape(), out.dtype(), gpu.device());
    return into(padded, bias) && run_repitch(gpu, out, padded);
  }

  Shape shape() const { return {a.shape()[0], a.shape()[1], b.shape()[2]}; }
};

void require_feature(const Context& gpu, Feature feature, const char* name, const char* capability) {
  if (!gpu.has(feature))
    fail("matmul", gpu.describe(), " has no ", name, " products, which need capability ", capability);
}

Product prepare(Context& gpu, const kind::Matmul& op, const Call& call) {
  const bool fp8 = op.op == ProductOp::fp8;
  if (fp8) require_feature(gpu, Feature::fp8, "FP8", "8.9");
  if (op.op == ProductOp::tf32) require_feature(gpu, Feature::tf32, "TF32", "8.0");
  if (call.in[op.a]->dtype() == DType::bf16) require_feature(gpu, Feature::bf16, "bf16", "8.0");

  auto usable = [&](const Array& given) {
    if (fp8) return given;
    // Tensors that are merely stored in FP8 are multiplied as f16, which holds them exactly, on any GPU.
    const Array array = size_of(given.dtype()) == 1 ? convert(given, DType::f16) : given;
    return axis_along_memory(array) ? array : clone(array);
  };
  Product product{gpu, op.op, usable(*call.in[op.a]), usable(*call.in[op.b])};
  if (const auto shapes = padded_shapes(op.op, product.a, product.b)) {
    auto pad = [&](Array& operand, std::size_t which, std::size_t depth) {
      // An FP8 product takes only operands that both run along the depth.
      const std::size_t inner = fp8 ? depth : axis_along_memory(operand).value();
      operand = padded_operand(gpu, operand, (*shapes)[which], inner, depth, op.has_padding[which]);
    };
    pad(product.a, op.a, 2);
    pad(product.b, op.b, 1);
    product.is_padded = true;
  }
  const Array *a_step = call.in[op.a_step], *b_step = call.in[op.b_step];
  if (fp8 && a_step && a_step->rank() == 2) {
    product.a_steps = block_steps(gpu, *a_step, call.in[op.a]->shape()[1], product.a.shape()[1]);
    product.b_steps = block_steps(gpu, b_step->transposed(0, 1), call.in[op.b]->shape()[2], product.b.shape()[2]);
  } else if (fp8 && a_step) {
    product.a_steps = {aligned(*a_step, DType::f32)};
    product.b_steps = {aligned(*b_step, DType::f32)};
  }
  return product;
}

}  // namespace

void run(Context& gpu, const kind::Matmul& op, const Call& call) {
  const Array& out = *call.out[op.result];
  const Array* bias = call.in[op.bias];
  if (out.numel() == 0) return;
  if (call.in[op.a]->shape()[2] == 0) return bias ? copy_into(out, *bias) : fill(out, 0);

  const Product product = prepare(gpu, op, call);
  const DType dtype = out.dtype();
  const bool fp8 = op.op == ProductOp::fp8;
  const bool offered = dtype == call.compute || (fp8 ? size_of(dtype) == 2 : dtype == product.a.dtype());
  const bool bias_fits = !bias || ((bias->dtype() == dtype || dtype == call.compute) && !(fp8 && dtype == DType::f32));
  const bool scales_afterwards = !fp8 && call.in[op.a_step];  // cuBLASLt takes steps only in FP8
  if (offered && bias_fits && !scales_afterwards && product.into_unpadded(out, bias, op.has_padding[2])) return;

  // Otherwise the sums stay in the compute type, and one more pass adds the bias and rounds them, once.
  const Array sums(product.shape(), call.compute, gpu.device());
  if (!product.into(sums, nullptr)) {
    fail("matmul", "cuBLASLt has no algorithm for ", *call.in[op.a], " by ", *call.in[op.b], " on ", gpu.describe());
  }
  const Array wanted = sums.sliced(1, 0, out.shape()[1]).sliced(2, 0, out.shape()[2]);
  if (scales_afterwards) {
    const Array step({}, DType::f32, gpu.device());
    map_into(step, MapOp::mul, 0, DType::f32, {.arrays = {call.in[op.a_step], call.in[op.b_step]}});
    map_into(wanted, MapOp::mul, 0, DType::f32, {.arrays = {&wanted, &step}});
  }
  map_into(out, bias ? MapOp::add : MapOp::copy, 0, call.compute, {.arrays = {&wanted, bias}});
}

}  // namespace mantissa::detail::cuda
