#include "core/base/dims.h"

#include <algorithm>
#include <numeric>

#include "core/base/error.h"
#include "core/base/limits.h"

namespace ortt {

int64_t Product(DimsView shape) {
  // The bound leaves room to multiply by an element's size, and applies to empty shapes too,
  // whose strides are products of the other sizes.
  constexpr int64_t kMostElements = int64_t{1} << 56;
  ORTT_CHECK(std::ssize(shape) <= limits::kAxes, "a shape has {} axes, and the limit is {}",
             shape.size(), limits::kAxes);
  int64_t product = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    ORTT_CHECK(size >= 0, "the shape {} has a negative size", ToString(shape));
    ORTT_CHECK(size <= kMostElements / product, "the shape {} is too large", ToString(shape));
    empty |= size == 0;
    product *= std::max<int64_t>(size, 1);
  }
  return empty ? 0 : product;
}

std::string ToString(DimsView dims) {
  std::string text = "[";
  for (const int64_t size : dims) text += (text.size() > 1 ? ", " : "") + std::to_string(size);
  return text + "]";
}

Dims Iota(int64_t count) {
  Dims dims(count);
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

Dims SubDims(DimsView dims, int64_t begin, int64_t end) {
  const int64_t rank = std::ssize(dims);
  begin = std::clamp<int64_t>(begin < 0 ? begin + rank : begin, 0, rank);
  end = std::clamp<int64_t>(end < 0 ? end + rank : end, begin, rank);
  return {dims.begin() + begin, dims.begin() + end};
}

Dims Join(DimsView front, DimsView back) {
  Dims dims(front.begin(), front.end());
  dims.insert(dims.end(), back.begin(), back.end());
  return dims;
}

Dims Permute(DimsView dims, DimsView order) {
  Dims permuted;
  for (const int64_t axis : order) permuted.push_back(dims[axis]);
  return permuted;
}

Dims InversePermutation(DimsView order) {
  Dims inverse(order.size(), -1);
  for (int64_t i = 0; i < std::ssize(order); ++i) {
    ORTT_CHECK(order[i] >= 0 && order[i] < std::ssize(order) && inverse[order[i]] < 0,
               "{} is not a permutation", ToString(order));
    inverse[order[i]] = i;
  }
  return inverse;
}

int64_t NormalizeAxis(int64_t axis, int64_t rank) {
  ORTT_CHECK(axis >= -rank && axis < rank, "axis {} is out of range for rank {}", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Dims BroadcastShapes(DimsView a, DimsView b) {
  Dims shape(std::max(a.size(), b.size()));
  for (size_t i = 1; i <= shape.size(); ++i) {
    const int64_t x = i <= a.size() ? a[a.size() - i] : 1;
    const int64_t y = i <= b.size() ? b[b.size() - i] : 1;
    ORTT_CHECK(x == y || x == 1 || y == 1, "the shapes {} and {} do not broadcast", ToString(a),
               ToString(b));
    shape[shape.size() - i] = x == 1 ? y : x;
  }
  return shape;
}

}  // namespace ortt
