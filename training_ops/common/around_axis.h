// Views a row-major tensor as [outer, size, inner], where `size` is the extent of one chosen axis.
#pragma once

#include "core/base/dims.h"

namespace ortt {

struct AroundAxis {
  AroundAxis(const Dims& shape, int64_t any_axis)
      : axis(NormalizeAxis(any_axis, std::ssize(shape))),
        outer(Product(SubDims(shape, 0, axis))),
        size(shape[axis]),
        inner(Product(SubDims(shape, axis + 1))) {}

  // A line is the `size` elements, `inner` apart, that differ only along the axis.
  int64_t lines() const { return outer * inner; }
  int64_t LineStart(int64_t line) const { return line / inner * size * inner + line % inner; }

  int64_t axis, outer, size, inner;
};

}  // namespace ortt
