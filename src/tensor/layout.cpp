#include "layout.h"

namespace mantissa::detail {

void Layout::merge_axes(const Array& array, const Shape& shape, std::size_t moved) {
  const std::size_t axes = shape.size();
  const std::size_t extra = axes - array.rank();
  sizes[0] = strides[0] = 1;
  for (std::size_t i = axes; i-- > 0;) {
    const std::size_t axis = i >= moved ? i - moved : i + axes - moved;
    if (shape[axis] == 1) continue;
    const std::int64_t stride = axis >= extra && array.shape()[axis - extra] != 1 ? array.strides()[axis - extra] : 0;
    const int last = rank - 1;
    if (sizes[last] == 1) strides[last] = stride;
    if (stride == sizes[last] * strides[last]) {
      sizes[last] *= shape[axis];
    } else {
      sizes[rank] = shape[axis];
      strides[rank++] = stride;
    }
  }
}

}  // namespace mantissa::detail
