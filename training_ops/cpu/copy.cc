#include "training_ops/cpu/copy.h"

#include <algorithm>

namespace ortt::cpu {
namespace {

constexpr int64_t kTileElements = 4096;
constexpr int64_t kTransposedColumns = 64;

// Loops in the destination's order, but makes the source's contiguous axis the rows of a tile. A
// transposition then uses whole cache lines on both sides.
Dims CopyOrder(const Layout& from, const Layout& to) {
  Dims order = to.Order();
  std::erase_if(order, [&](int64_t axis) { return to.shape[axis] == 1; });
  if (order.empty() || std::abs(from.strides[order.back()]) <= 1) return order;
  auto run = order.end() - 1;  // The axes from here on merge into the columns.
  while (run != order.begin() && from.strides[run[-1]] == from.strides[*run] * from.shape[*run])
    --run;
  const auto inner = std::find_if(order.begin(), run, [&](auto a) { return from.strides[a] == 1; });
  if (inner != run) std::rotate(inner, inner + 1, run);
  return order;
}

}  // namespace

StridedCopy::StridedCopy(const Layout& from, const Layout& to, int threads)
    : element_size_(SizeOf(from.dtype)),
      nest_(to.shape, CopyOrder(from, to), {from.strides, to.strides}),
      tile_columns_(std::clamp<int64_t>(
          nest_.columns(), 1,
          std::abs(nest_.column_stride(0)) > 1 ? kTransposedColumns : kTileElements)),
      tile_rows_(kTileElements / tile_columns_),
      counts_(nest_.TileCounts(tile_rows_, tile_columns_)),
      from_strides_(nest_.TileStrides(0, tile_rows_, tile_columns_)),
      to_strides_(nest_.TileStrides(1, tile_rows_, tile_columns_)),
      workers_(threads, Product(counts_), std::min(tile_rows_, nest_.rows()) * tile_columns_),
      copy_(FindTileCopy(from.dtype)) {}

void StridedCopy::operator()(const void* from, void* to) const {
  if (from == to) return;
  workers_.Each([&](int64_t tile) {
    const int64_t column = tile % counts_.back() * tile_columns_;
    const int64_t row = tile / counts_.back() % counts_[counts_.size() - 2] * tile_rows_;
    copy_(static_cast<const std::byte*>(from) +
              OffsetOf(tile, counts_, from_strides_) * element_size_,
          {nest_.row_stride(0), nest_.column_stride(0)},
          static_cast<std::byte*>(to) + OffsetOf(tile, counts_, to_strides_) * element_size_,
          {nest_.row_stride(1), nest_.column_stride(1)},
          {std::min(tile_rows_, nest_.rows() - row),
           std::min(tile_columns_, nest_.columns() - column)});
  });
}

}  // namespace ortt::cpu
