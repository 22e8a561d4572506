// Kernels as functions of Arrays: each allocates its result and launches a Call. Ops have checked the arguments.
#pragma once

#include "backend.h"
#include "element.h"
#include "elementwise.h"

namespace mantissa::detail {

/// The operands of a map kernel, by Slot. An input with no array is the scalar at its index.
struct MapInputs {
  std::array<const Array*, slot_count> arrays = {};
  std::array<double, 4> scalars = {};
};

/// Writes a variant of an elementwise op to `out`.
void map_into(const Array& out, MapOp op, int variant, DType compute, const MapInputs& inputs);

/// Copies `from`, broadcast and rounded once, to `to` on the same device.
void copy_into(const Array& to, const Array& from);
void fill(const Array& array, double value);
Array filled(const Shape& shape, double value, DType dtype, Device device);

/// A new dense array whose axes lie in memory in the order of `strides`.
Array with_axis_order(const Shape& strides, const Shape& shape, DType dtype, Device device);

/// A contiguous copy.
Array clone(const Array& array);
/// These return `array` itself if it already fits.
Array contiguous(const Array& array);
Array convert(const Array& array, DType dtype);
Array transfer(const Array& array, Device device);

/// Reduces over `axes`, which the result lacks. A sum is divided by `divisor` before it is rounded.
Array reduce(ReduceOp op, const Array& x, AxisSet axes, DType dtype, double divisor = 1);

/// [.., M, K] times [.., K, N] with equal leading axes, plus an optional bias of [N], rounded once to `dtype`. For
/// codes, `steps` has what a code of each of the two is worth.
Array multiply(const Array& a, const Array& b, const Array* bias, DType dtype, ProductOp op = ProductOp::exact,
               Operands steps = {});

/// Runs an OrderOp, with `count` results for each row.
Array order(OrderOp op, const Array& x, std::int64_t count, const Array* values = nullptr);

/// Picks along `axis`: result[i, j, k] = table[i, index[i, j, k], k]. The other axes of the two agree.
Array gather(const char* name, const Array& table, std::size_t axis, const Array& index);

/// The reverse of `gather`: a copy of `table` with `items` added at the indexed places, summed in the compute type.
Array scatter_add(const char* name, const Array& table, std::size_t axis, const Array& index, const Array& items);
/// The same in place, for a contiguous table of a compute type.
void scatter_add_into(const char* name, const Array& table, std::size_t axis, const Array& index, const Array& items);
/// Writes `items`, of the table's dtype, at the indexed places of a contiguous table. No two may go to one place.
void scatter_into(const char* name, const Array& table, std::size_t axis, const Array& index, const Array& items);

/// The joint L2 norm, in f64, of the arrays times an f64 `factor`, if there is one. With `stores`, they keep that
/// product.
Array rescale(const char* name, const std::vector<const Array*>& arrays, const Array* factor, bool stores = true);

/// Fails with the literals `name` and `message`, and an optional f64 value, unless `condition` holds. Never waits.
void require(const char* name, const Array& condition, const char* message, const Array* value = nullptr);

}  // namespace mantissa::detail
