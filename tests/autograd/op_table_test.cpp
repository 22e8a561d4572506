// The checks that every row of the op table gets.
#include "op_table.h"

#include <algorithm>
#include <sstream>

#include "autograd/policy/op_scope.h"

const std::vector<OpRow>& op_table() {
  static const std::vector<OpRow> table = [] {
    std::vector<OpRow> rows;
    add_elementwise_rows(rows);
    add_reduction_rows(rows);
    add_layout_rows(rows);
    add_index_rows(rows);
    add_product_and_loss_rows(rows);
    add_model_rows(rows);
    add_attention_rows(rows);
    add_row_rows(rows);
    add_function_rows(rows);
    add_linalg_rows(rows);
    // OP_ROWS=linear,soft keeps only the rows whose names start with one of those.
    if (const char* wanted = std::getenv("OP_ROWS")) {
      std::erase_if(rows, [&](const OpRow& row) {
        std::istringstream list(wanted);
        for (std::string start; std::getline(list, start, ',');) {
          if (row.name.starts_with(start)) return false;
        }
        return true;
      });
    }
    return rows;
  }();
  return table;
}

namespace {

std::string op_name(const OpRow& row) { return row.name.substr(0, row.name.find(' ')); }

/// Older GPUs have no bf16 products.
bool can_run(const OpRow& row, DType dtype, Device device) {
  return (row.gives != Gives::floating && row.name != "einsum") || has_products(device, dtype);
}

Tensors make_inputs(const OpRow& row, const Inputs& inputs, DType dtype, Device device) {
  manual_seed(7);
  Tensors tensors;
  for (const Input& input : inputs) {
    Tensor x = input.below > 0 ? randint(0, input.below, input.shape)
                               : row.low + (row.high - row.low) * rand(input.shape, DType::f64);
    if (input.below == 0 && !is_floating(dtype)) x = row.low > 0 ? ceil(x) : size_of(dtype) == 1 ? floor(abs(x)) : x;
    tensors.push_back((input.below > 0 ? x : x.to(dtype)).to(device));
  }
  return tensors;
}

Tensors each_floating(Tensors tensors, const std::function<Tensor(const Tensor&)>& change) {
  for (Tensor& tensor : tensors) {
    if (is_floating(tensor.dtype())) tensor = change(tensor);
  }
  return tensors;
}

DType result_dtype(Gives gives, DType dtype) {
  if (gives == Gives::boolean) return DType::boolean;
  if (gives == Gives::index) return DType::i64;
  if (is_floating(dtype) || gives == Gives::same) return dtype;
  return gives == Gives::real ? DType::f32 : DType::i64;
}

double largest_finite(const Values& list) {
  double largest = 0;
  for (const double value : list) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  return largest;
}

/// What a row's `rounds_inside` allows, as a part of the largest value.
double inner_rounding(const OpRow& row, DType dtype, Device device) {
  return device.is_cuda() && size_of(dtype) == 2 ? row.rounds_inside * finfo(dtype).eps / 2 : 0;
}

/// The result may be off by one rounding to its dtype, and a few roundings in the compute type, and no more.
void check_result(const OpRow& row, const Tensor& got, const Reference& expected) {
  REQUIRE_EQ(got.shape(), expected.shape);
  const Tensor exact = tensor(expected.data, expected.shape, DType::f64);
  if (!is_floating(got.dtype())) {
    CHECK_CLOSE(values(got), values(exact.to(DType::i64).to(got.dtype())), 0);
    return;
  }
  const FloatInfo info = finfo(got.dtype());
  const double noise = (8 * finfo(got.dtype() == DType::f64 ? DType::f64 : DType::f32).eps +
                        inner_rounding(row, got.dtype(), got.device())) *
                       std::max(1.0, largest_finite(expected.data));
  const Tensor overflowed = where(isfinite(exact.to(got.dtype())), exact, exact.to(got.dtype()));
  CHECK_CLOSE(values(got), values(overflowed), info.eps / 2, noise + info.smallest_subnormal / 2);
}

void check_values(const OpRow& row, const Tensors& inputs, DType dtype) {
  References references;
  Tensors strided;
  for (const Tensor& input : inputs) {
    references.push_back({input.shape(), values(input)});
    strided.push_back(scattered(input));
  }
  const Reference expected = row.reference(references);
  for (const Tensors& given : {inputs, strided}) {
    const Tensor got = row.op(given);
    REQUIRE_EQ(got.dtype(), result_dtype(row.gives, dtype));
    REQUIRE_EQ(got.device(), inputs[0].device());
    check_result(row, got, expected);
  }
}

/// The gradients of the floating inputs, along a fixed seed that every dtype holds exactly.
Tensors gradients(const OpRow& row, const Tensors& inputs, bool create_graph) {
  const Tensors given = each_floating(inputs, [](const Tensor& x) { return x.detach().requires_grad_(); });
  const Tensor y = row.op(given);
  if (!y.requires_grad()) return {};
  Tensors leaves = given;
  std::erase_if(leaves, [](const Tensor& x) { return !x.requires_grad(); });
  manual_seed(3);
  const Tensor seed = (randint(-4, 5, y.shape()) / 4).to(y.dtype()).to(y.device());
  Tensors grads = grad(y, leaves, {.seed = seed, .create_graph = create_graph, .allow_unused = true});
  for (std::size_t i = 0; i < grads.size(); ++i) {
    if (!grads[i].defined()) grads[i] = zeros_like(leaves[i]);
    REQUIRE_EQ(grads[i].shape(), leaves[i].shape());
    REQUIRE_EQ(grads[i].dtype(), leaves[i].dtype());
  }
  return grads;
}

/// Runs `check` on each row's small cases, or on its large one, on every device.
void for_each_case(bool large, const std::function<void(const OpRow&, const Inputs&, Device)>& check) {
  REQUIRE_MESSAGE(!op_table().empty(), "OP_ROWS matches no row");
  for (const OpRow& row : op_table()) {
    for (std::size_t index = 0; index < row.cases.size(); ++index) {
      if (large != (index + 1 == row.cases.size())) continue;
      for (const Device device : test_devices()) {
        INFO(row.name, ", case ", index, ", on ", device);
        check(row, row.cases[index], device);
      }
    }
  }
}

}  // namespace

TEST_CASE("op table: has a row for every op that autocast knows" * doctest::skip(std::getenv("OP_ROWS") != nullptr)) {
  for (const std::string_view name : detail::op_names()) {
    INFO(name);
    CHECK(std::ranges::any_of(op_table(), [&](const OpRow& row) { return op_name(row) == name; }));
  }
}

TEST_CASE("op table: values in every floating dtype, contiguous and strided") {
  for_each_case(false, [](const OpRow& row, const Inputs& inputs, Device device) {
    for (const DType dtype : floating_dtypes) {
      INFO(dtype);
      if (can_run(row, dtype, device)) check_values(row, make_inputs(row, inputs, dtype, device), dtype);
    }
  });
}

TEST_CASE("op table: values in every integer dtype") {
  for_each_case(false, [](const OpRow& row, const Inputs& inputs, Device device) {
    for (const DType dtype : integer_dtypes) {
      INFO(dtype);
      const Tensors x = make_inputs(row, inputs, dtype, device);
      if (row.gives == Gives::floating) {
        CHECK_ERROR(row.op(x), op_name(row), "floating");
      } else if (dtype == DType::boolean && (row.name == "sub" || row.name == "neg")) {
        CHECK_ERROR(row.op(x), row.name, "booleans");
      } else {
        check_values(row, x, dtype);
      }
    }
  });
}

TEST_CASE("op table: large inputs, with the same bits for any number of threads") {
  for_each_case(true, [](const OpRow& row, const Inputs& inputs, Device device) {
    const Tensors x = make_inputs(row, inputs, DType::f32, device);
    check_values(row, x, DType::f32);
    const Tensors narrow = each_floating(
        x, [&](const Tensor& t) { return t.to(can_run(row, DType::bf16, device) ? DType::bf16 : DType::f16); });
    auto everything = [&](int threads) {
      const Threads scope(threads);
      Tensors results = gradients(row, x, false);
      results.insert(results.end(), {row.op(x), row.op(narrow)});
      for (Tensor& result : results) result = flatten(result).to(DType::f64);
      return concat(results);
    };
    // The fused backward of a large case runs in pieces, which no small case has.
    const Values exact =
        values(gradients(row, each_floating(x, [](const Tensor& t) { return t.to(DType::f64); }), true));
    CHECK_CLOSE(values(gradients(row, x, false)), exact, 0, 1e-5 * std::max(1.0, largest_finite(exact)));
    const Tensor serial = everything(1);
    for (int threads = 2; threads <= (device.is_cuda() ? 2 : 3); ++threads)
      CHECK_EQ(sum(everything(threads) != serial && !isnan(serial)).item(), 0);
  });
}

TEST_CASE("op table: gradients to second order") {
  // The whole Jacobian is taken, so this is for the smallest cases. Each row must have one with values in it.
  std::map<std::string, int> checked;
  for_each_case(false, [&](const OpRow& row, const Inputs& inputs, Device device) {
    const Tensors x = each_floating(make_inputs(row, inputs, DType::f64, device), parameter);
    const Tensor y = row.op(x);
    CHECK_EQ(y.requires_grad(), is_floating(y.dtype()));
    if (!y.requires_grad()) return;
    const bool is_small = values(x).size() <= 50 && all(isfinite(y)).item() != 0;
    checked[row.name] += is_small && !values(x).empty() ? 1 : 0;
    if (!is_small) return;
    CHECK_NOTHROW(gradcheck(row.op, x, {.atol = 1e-7, .rtol = 1e-6, .order = 2}));
  });
  for (const auto& row : checked) CHECK_MESSAGE(row.second > 0, row.first);
}

TEST_CASE("op table: the fused backward agrees with the composed one, on strided inputs, and in every dtype") {
  for_each_case(false, [](const OpRow& row, const Inputs& inputs, Device device) {
    for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16}) {
      if (!can_run(row, dtype, device)) continue;
      INFO(dtype);
      const Tensors x = make_inputs(row, inputs, dtype, device);
      const Values exact =
          values(gradients(row, each_floating(x, [](const Tensor& t) { return t.to(DType::f64); }), true));
      const double tolerance = (size_of(dtype) > 2 ? 16 : 2) * finfo(dtype).eps * std::max(1.0, largest_finite(exact));
      CHECK_CLOSE(values(gradients(row, x, false)), exact, 0, tolerance);
      CHECK_CLOSE(values(gradients(row, x, true)), exact, 0, tolerance);
      CHECK_CLOSE(values(gradients(row, each_floating(x, scattered), false)), exact, 0, tolerance);
    }
  });
}

TEST_CASE("op table: bad input") {
  for (const OpRow& row : op_table()) {
    INFO(row.name);
    for (const BadCall& bad : row.bad) {
      std::vector<std::string> parts = bad.message;
      parts.push_back(op_name(row) + ": ");
      CHECK_EQ(wrong_error(bad.call, parts), "");
    }
    Tensors x = make_inputs(row, row.cases[0], DType::f32, Device::cpu());
    x[0] = Tensor();
    CHECK_ERROR(row.op(x), "undefined");
  }
}
