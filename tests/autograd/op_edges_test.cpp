// The op table's edge pass. Rows run in f32, bf16 and f16 on values near the ends of the dtype's range. Results are
// held against the row's reference, and gradients against those in f64, where none of these values is near an edge.
#include "op_table.h"
#include "tensor/elementwise.h"
#include "tensor/shape_rules.h"

namespace {

const std::vector<DType> narrow_dtypes = {DType::f32, DType::bf16, DType::f16};

bool is_among(const OpRow& row, const std::vector<std::string>& names) {
  return std::ranges::count(names, row.name.substr(0, row.name.find(' '))) > 0;
}

/// The result, and then each floating input's gradient, if there are any. `seed` is repeated over the result.
Tensors result_and_gradients(const OpRow& row, Tensors x, const Values& seed, bool create_graph) {
  Tensors leaves;
  for (Tensor& input : x) {
    if (is_floating(input.dtype())) leaves.push_back(input = input.detach().requires_grad_());
  }
  const Tensor y = row.op(x);
  if (!y.requires_grad()) return {y};
  Values repeated(y.numel());
  for (std::size_t i = 0; i < repeated.size(); ++i) repeated[i] = seed[i % seed.size()];
  const Tensor g = tensor(repeated, y.shape(), y.dtype(), y.device());
  Tensors all = grad(y, leaves, {.seed = g, .create_graph = create_graph, .allow_unused = true});
  std::erase_if(all, [](const Tensor& gradient) { return !gradient.defined(); });
  all.insert(all.begin(), y);
  return all;
}

Tensors converted(Tensors x, DType dtype, Device device) {
  for (Tensor& input : x) input = (is_floating(input.dtype()) ? input.to(dtype) : input).to(device);
  return x;
}

Values reference_values(const OpRow& row, const Tensors& x) {
  References references;
  for (const Tensor& input : x) references.push_back(reference_of(input));
  return row.reference(references).data;
}

/// Whether the dtype holds the value with all its digits.
bool is_normal_in(DType dtype, double value) {
  return std::abs(value) >= finfo(dtype).smallest_normal && std::abs(value) <= finfo(dtype).max;
}

/// Empty if `got` is within a rounding, `relative` and `absolute` of `exact`, at each place that counts.
std::string miss(const Tensor& got, const Values& exact, double relative, double absolute,
                 const std::function<bool(std::size_t)>& counts) {
  const FloatInfo info = finfo(is_floating(got.dtype()) ? got.dtype() : DType::f64);
  const Values seen = values(got);
  for (std::size_t i = 0; i < seen.size(); ++i) {
    const bool overflows = std::abs(exact[i]) > info.max * (1 - relative) && seen[i] == exact[i] * INFINITY;
    if (overflows || !counts(i)) continue;
    const std::string wrong = difference({seen[i]}, {exact[i]}, info.eps + relative,
                                         absolute + info.smallest_normal * std::max(info.eps, 1e-3));
    if (!wrong.empty()) return "at " + std::to_string(i) + ", " + wrong;
  }
  return "";
}

/// Every combination of the edges, for `count` inputs.
Tensors grid_of_edges(std::size_t count, DType dtype) {
  const FloatInfo info = finfo(dtype);
  const Tensor sizes = tensor({0, info.smallest_subnormal, info.smallest_normal, 1e-25, 1e-20, 1e-3, 0.5, 1, 2, 5, 9,
                               20, 1e4, 1e20, info.max, INFINITY},
                              dtype);
  const Tensor edges = concat({sizes, -sizes});
  Tensors grid;
  for (std::size_t i = 0; i < count; ++i) {
    const Tensor along = reshape(edges, with(std::vector<int64_t>(count, 1), static_cast<int64_t>(i), edges.numel()));
    grid.push_back(flatten(clone(expand(along, std::vector<int64_t>(count, edges.numel())))));
  }
  return grid;
}

}  // namespace

TEST_CASE("op edges: elementwise ops on every combination of zeros, subnormals, huge values and infinities") {
  std::vector<OpRow> rows;
  add_elementwise_rows(rows);
  for (const OpRow& row : rows) {
    if (row.name.find(' ') != std::string::npos) continue;  // the same op, with a number for a tensor
    for (const DType dtype : narrow_dtypes) {
      const Tensors x = grid_of_edges(row.cases[0].size(), dtype);
      const Values y = reference_values(row, x);
      for (const double seed : dtype == DType::f16 || x.size() > 2 ? Values{1} : Values{0, 1, 0x1p-66, 0x1p66}) {
        const Tensors wide = result_and_gradients(row, converted(x, DType::f64, Device::cpu()), {seed}, false);
        const Tensors slopes = result_and_gradients(row, converted(x, DType::f64, Device::cpu()), {1}, false);
        for (const Device device : test_devices()) {
          for (const bool create_graph : {false, true}) {
            INFO(row.name, " in ", dtype, " on ", device, ", seed ", seed, ", create_graph ", create_graph);
            const Tensors got = result_and_gradients(row, converted(x, dtype, device), {seed}, create_graph);
            CHECK_EQ(miss(got[0], y, 1e-5, 0, [&](std::size_t i) { return !std::isnan(y[i]); }), "");
            for (std::size_t input = 1; input < got.size(); ++input) {
              // A gradient counts where the result is in range. A seed other than 1 cannot bring back a derivative
              // that has underflowed.
              const Values exact = values(wide[input]), slope = values(slopes[input]);
              auto counts = [&](std::size_t i) {
                const bool is_in_range = is_normal_in(dtype, y[i]) || (y[i] == 0 && seed <= 1);
                return is_in_range && !std::isnan(exact[i]) && (seed <= 1 || std::abs(slope[i]) >= 1e-37);
              };
              INFO("input ", input - 1);  // rsqrt's derivative is the cube of its result, and so of a rounding
              CHECK_EQ(miss(got[input], exact, 3e-5 + (row.name == "rsqrt" ? finfo(dtype).eps : 0), 0, counts), "");
            }
          }
        }
      }
    }
  }
}

TEST_CASE("op edges: the other ops on tiny, huge, constant and offset values") {
  struct Pattern {
    double offset, scale;
  };
  for (const OpRow& row : op_table()) {
    if (std::ranges::any_of(detail::map_table, [&](const detail::MapInfo& op) { return is_among(row, {op.name}); }))
      continue;
    // Ops that sum as they go promise nothing once a partial sum overflows.
    const bool sums = is_among(row, {"sum", "cumsum", "matmul", "linear", "conv2d", "conv_transpose2d", "avg_pool2d",
                                     "adaptive_avg_pool2d", "kl_div", "attention", "scatter_add", "mse_loss", "l1_loss",
                                     "binary_cross_entropy_with_logits", "cross_entropy"});
    for (const Pattern pattern :
         {Pattern{0, 0}, {0, 1e-25}, {0, 1e-20}, {0, 1e20}, {0, 3e38}, {1234.567, 0}, {1e30, 0}, {1e4, 1e-2}}) {
      if (sums && pattern.offset + pattern.scale > 1e10) continue;
      // Such matrices are all but singular.
      if (row.name.starts_with("linalg::") && pattern.offset + pattern.scale > 1) continue;
      if (is_among(row, {"attention"}) && pattern.offset > 0) continue;  // exp magnifies the rounding of large scores
      for (const Inputs& inputs : row.cases) {
        if (detail::product(inputs[0].shape, 0, inputs[0].shape.size()) > 700) continue;
        manual_seed(7);
        Tensors x;
        for (const Input& input : inputs) {  // the first input has the pattern
          const Tensor noise = 2 * rand(input.shape, DType::f64) - 1;
          x.push_back(input.below > 0 ? randint(0, input.below, input.shape)
                      : x.empty()     ? (pattern.offset + pattern.scale * noise).to(DType::f32)
                                      : (row.low > 0 ? noise + 2 : noise).to(DType::f32));
        }
        const Values seed{1, -0.5, 0.25, 0, -1, 0.75, 0.5};
        const Tensors wide = result_and_gradients(row, converted(x, DType::f64, Device::cpu()), seed, false);
        const bool is_largest = pattern.scale > 1e38;
        for (const Device device : test_devices()) {
          if (is_largest && device.is_cuda() && is_among(row, {"mean", "var"})) continue;  // there they sum as they go
          for (const bool create_graph : {false, true}) {
            Tensors got = result_and_gradients(row, converted(x, DType::f32, device), seed, create_graph);
            // Such a variance has overflowed, and in evaluation the weight's gradient sums the input itself.
            if (is_largest && (is_among(row, {"var"}) || row.name == "batch_norm in evaluation")) got.resize(1);
            for (std::size_t part = 0; part < got.size(); ++part) {
              if (got[part].numel() == 0) continue;
              INFO(row.name, " of ", inputs[0].shape, " on ", device, " at ", pattern.offset, " +- ", pattern.scale,
                   ", part ", part, ", create_graph ", create_graph);
              const Values exact = values(wide[part]);
              const double largest = max(where(isfinite(wide[part]), abs(wide[part]), 0)).item();
              CHECK_EQ(miss(got[part], exact, 0, 1e-5 * largest, [&](std::size_t i) { return !std::isnan(exact[i]); }),
                       "");
            }
          }
        }
      }
    }
  }
}
