// How a tensor's elements lie in memory: a type, a shape and strides.
#pragma once

#include <optional>
#include <string>

#include "core/base/dims.h"
#include "core/base/dtype.h"

namespace ortt {

// An "order" lists a tensor's axes from the outermost in memory to the innermost.
struct Layout {
  DType dtype = DType::kUnknown;
  Dims shape;
  Dims strides;  // In elements. Zero repeats an element, and a negative stride runs backwards.

  static Layout RowMajor(DType dtype, const Dims& shape);
  static Layout Dense(DType dtype, const Dims& shape, DimsView order);

  int64_t rank() const { return std::ssize(shape); }
  int64_t count() const { return Product(shape); }
  int64_t bytes() const { return count() * SizeOf(dtype); }

  // The memory from the lowest element to the highest, in bytes from the first element.
  struct Range {
    int64_t first = 0;
    int64_t bytes = 0;
  };
  Range Span() const;

  // The axes in order of decreasing stride.
  Dims Order() const;
  bool IsDense(DimsView order) const;
  bool IsRowMajor() const { return IsDense(Iota(rank())); }

  // The strides that broadcast this layout to the shape `target`.
  Dims BroadcastStrides(DimsView target) const;

  // The same elements with the axes in another order.
  Layout Permuted(DimsView order) const {
    return {dtype, Permute(shape, order), Permute(strides, order)};
  }

  // The same elements under another shape, if strides can express that.
  std::optional<Layout> Reshaped(const Dims& target) const;

  bool operator==(const Layout&) const = default;
};

// A layout over another tensor's memory, starting `offset` elements into it.
struct View {
  Layout layout;
  int64_t offset = 0;
};

// The order of [batch, channels, space...] that puts the channels innermost.
Dims ChannelsLast(int64_t rank);

// "float32[2, 3]"
std::string ToString(DType dtype, DimsView shape);

}  // namespace ortt
