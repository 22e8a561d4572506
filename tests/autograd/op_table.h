// The op table. Every op is a row, and op_table_test.cpp runs the same checks on all of them.
#pragma once

#include "reference.h"

/// The dtype of an op's result.
enum class Gives : std::uint8_t {
  same,      ///< its inputs'
  real,      ///< likewise, but f32 for integers
  floating,  ///< its inputs', and it refuses integers
  counted,   ///< likewise, but i64 for integers
  boolean,
  index,
};

/// One input: values of the dtype under test, or, if `below` is set, i64 indices below it.
struct Input {
  Shape shape;
  int64_t below = 0;
};
using Inputs = std::vector<Input>;

struct BadCall {
  std::function<void()> call;
  std::vector<std::string> message;  ///< parts of the error, besides the op's name
};

struct OpRow {
  std::string name;  ///< the op's, and after a space what sets this row apart
  std::function<Tensor(const Tensors&)> op;
  std::function<Reference(const References&)> reference;
  std::vector<Inputs> cases;  ///< the last is large enough for threads; the others include odd and empty shapes
  Gives gives = Gives::same;
  std::vector<BadCall> bad = {};
  double low = -3;
  double high = 3;
  /// How often a GPU may round an intermediate of a 16-bit op to that dtype. Each costs half a unit in the last place
  /// of the largest value.
  int rounds_inside = 0;
};

const std::vector<OpRow>& op_table();

// Its parts.
void add_elementwise_rows(std::vector<OpRow>& table);
void add_reduction_rows(std::vector<OpRow>& table);
void add_layout_rows(std::vector<OpRow>& table);
void add_index_rows(std::vector<OpRow>& table);
void add_product_and_loss_rows(std::vector<OpRow>& table);
void add_model_rows(std::vector<OpRow>& table);
void add_attention_rows(std::vector<OpRow>& table);
void add_row_rows(std::vector<OpRow>& table);
void add_function_rows(std::vector<OpRow>& table);
void add_linalg_rows(std::vector<OpRow>& table);

// Shorthands for rows. `x` holds the inputs.
#define OP(...) [=](const Tensors& x) { return __VA_ARGS__; }
#define IS(...) [=](const References& x) { return __VA_ARGS__; }
#define AT(shape, ...) IS(tabulate(shape, [&]([[maybe_unused]] const Index& i) -> double { return __VA_ARGS__; }))
#define BAD(call, ...)                     \
  BadCall {                                \
    [=] { (void)(call); }, { __VA_ARGS__ } \
  }

/// Cases with one input each.
inline std::vector<Inputs> each(const std::vector<Shape>& shapes) {
  std::vector<Inputs> cases(shapes.size());
  for (std::size_t i = 0; i < shapes.size(); ++i) cases[i] = {{shapes[i]}};
  return cases;
}

inline Input in(const Shape& shape, int64_t below = 0) { return {shape, below}; }

/// Runs `op` from a fixed seed, so that its dropout is the same each time.
inline Tensor seeded(const std::function<Tensor()>& op) {
  manual_seed(11);
  return op();
}

/// For a row that is several ops: they run in at least f32, and the result is rounded once. Integers stay as they are.
inline std::function<Tensor(const Tensors&)> rounded_once(const std::function<Tensor(const Tensors&)>& op) {
  return [op](Tensors x) {
    const DType dtype = x[0].dtype();
    for (Tensor& each : x) each = is_floating(dtype) ? each.to(promote_types(dtype, DType::f32)) : each;
    return op(x).to(dtype);
  };
}

inline Tensor if_given(const Tensors& x, std::size_t index) { return index < x.size() ? x[index] : Tensor(); }

inline Reference reference_of(const Tensor& x) { return {x.shape(), values(x)}; }
