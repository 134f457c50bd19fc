// Lists of sizes, strides or axes, and the arithmetic of shapes.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace ortt {

using Dims = std::vector<int64_t>;
using DimsView = std::span<const int64_t>;

// The number of elements in `shape`. Throws on a negative size or an overflow.
int64_t Product(DimsView shape);

// "[2, 3]"
std::string ToString(DimsView dims);

// 0, 1, ..., count - 1
Dims Iota(int64_t count);

// dims[begin:end], where a negative bound counts from the end.
Dims SubDims(DimsView dims, int64_t begin, int64_t end = INT64_MAX);

Dims Join(DimsView front, DimsView back);

// result[i] = dims[order[i]]
Dims Permute(DimsView dims, DimsView order);
Dims InversePermutation(DimsView order);

// Maps an axis in [-rank, rank) to [0, rank), or throws.
int64_t NormalizeAxis(int64_t axis, int64_t rank);

// NumPy's broadcasting rule. Throws where the shapes do not fit.
Dims BroadcastShapes(DimsView a, DimsView b);

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t RoundUp(int64_t a, int64_t multiple) { return CeilDiv(a, multiple) * multiple; }

// The offset of the `index`-th element, in row-major order, of a strided block.
inline int64_t OffsetOf(int64_t index, DimsView shape, DimsView strides) {
  int64_t offset = 0;
  for (size_t axis = shape.size(); axis-- > 0 && index > 0;) {
    offset += index % shape[axis] * strides[axis];
    index /= shape[axis];
  }
  return offset;
}

}  // namespace ortt
