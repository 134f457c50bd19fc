#include "training_ops/cpu/packed_product.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/base/switches.h"
#include "training_ops/common/layouts.h"

namespace ortt::cpu {
namespace {

// A block of the left operand stays in the L2 cache, and a panel of the right operand in L1. The
// panels come from a wide block that fits in L3, or from a narrow one in L2 if it is used only
// once.
constexpr int64_t kBlockRows = 144;
constexpr int64_t kWideBlock = 1024;
constexpr int64_t kNarrowBlock = 192;
constexpr int64_t kTileRows = 6;

// The number of elements in a packed block of the right operand.
int64_t PanelsFor(int64_t columns, const GemmLoops<float>& loops) {
  return kPackedDepth * RoundUp(std::min(columns, kWideBlock), loops.panel_width);
}

// Divides `total` into nearly equal pieces of at most `most`. Returns their size, rounded up to a
// multiple of `step`.
int64_t EvenPiece(int64_t total, int64_t most, int64_t step) {
  return RoundUp(CeilDiv(total, std::max<int64_t>(CeilDiv(total, most), 1)), step);
}

// [begin, end) numbers only the lines that are in the runs. Calls `visit(start, offset from begin,
// count)` for each contiguous piece of that range, where `start` is an index into the matrix.
template <typename Runs, typename Visitor>
void ForEachPiece(const Runs& runs, int64_t begin, int64_t end, Visitor visit) {
  auto run = std::partition_point(runs.begin(), runs.end(),
                                  [&](auto& r) { return r.before + r.count <= begin; });
  for (; run != runs.end() && run->before < end; ++run) {
    const int64_t first = std::max(begin, run->before);
    visit(run->start + first - run->before, first - begin,
          std::min(end, run->before + run->count) - first);
  }
}

template <typename Runs>
int64_t CountOf(const Runs& runs) {
  return runs.empty() ? 0 : runs.back().before + runs.back().count;
}

}  // namespace

PackedProduct::PackedProduct(KernelContext& context, const ProductLayouts& x, Gradient gradient)
    : size_{x.c.shape[x.c.rank() - 2], x.c.shape.back(), x.a.shape.back()},
      batch_(SubDims(x.c.shape, 0, -2)),
      a_batch_(BatchStrides(x.a, batch_)),
      b_batch_(BatchStrides(x.b, batch_)),
      c_batch_(BatchStrides(x.c, batch_)),
      a_matrix_(SubDims(x.a.strides, -2)),
      b_matrix_(SubDims(x.b.strides, -2)),
      grid_(ChooseGrid(size_, Product(batch_), context.threads())),
      workers_(context.threads(), Product(batch_) * grid_.m * grid_.n * grid_.k, INT32_MAX),
      left_(context, kBlockRows * kPackedPitch, workers_.size()),
      right_(context, PanelsFor(size_.n, loops_), workers_.size()),
      partial_sums_(context, (grid_.k - 1) * size_.m * size_.n),
      runs_(context, gradient == Gradient::kNeither ? 0 : std::max(size_.m, size_.k) / 2 + 1) {
  if (Product(batch_) > 1 || !IsEnabled("skip-zero-rows")) return;
  if (gradient == Gradient::kLeft) skips_ = a_matrix_[1] == 1 ? Skips::kRows : Skips::kDepthsOfLeft;
  if (gradient == Gradient::kRight && b_matrix_[1] == 1) skips_ = Skips::kDepthsOfRight;
}

// Chooses how many parts to cut each axis into, by a rough estimate of each worker's cycles.
ProductSize PackedProduct::ChooseGrid(ProductSize size, int64_t matrices, int threads) {
  const int64_t parts =
      matrices >= 4 * threads ? 1 : threads / std::gcd<int64_t>(matrices, threads);
  ProductSize best = {1, 1, 1};
  double least = INFINITY;
  for (int64_t m = 1; m <= parts; ++m) {
    for (int64_t n = 1; m * n <= parts; ++n) {
      const int64_t k = parts / (m * n);
      if (m * n * k != parts || (k > 1 && matrices > 1)) continue;
      const auto rows = static_cast<double>(RoundUp(CeilDiv(size.m, m), kTileRows));
      const auto columns = static_cast<double>(RoundUp(CeilDiv(size.n, n), 16));
      const double sums = static_cast<double>(k - 1) * static_cast<double>(size.m * size.n);
      const double cost =
          (rows * columns / 16 + (rows + columns) / 2) * static_cast<double>(CeilDiv(size.k, k)) +
          2 * sums;
      if (cost < least) std::tie(least, best) = std::pair(cost, ProductSize{m, n, k});
    }
  }
  return best;
}

// Finds the runs of lines that are not all zeros. The check of a line stops at its first nonzero
// elements, so a dense operand costs little.
std::span<const PackedProduct::Run> PackedProduct::FindRuns(const KernelArgs& args, const float* a,
                                                            const float* b) const {
  const bool is_by_row = skips_ == Skips::kRows;
  const bool is_right = skips_ == Skips::kDepthsOfRight;
  const Strided<const float> lines = {is_right ? b : a,
                                      is_right ? b_matrix_[0] : a_matrix_[is_by_row ? 0 : 1]};
  const int64_t length = is_right ? size_.n : is_by_row ? size_.k : size_.m;
  Run* const first = runs_(args);
  Run* end = first;
  int64_t found = 0;
  for (int64_t line = 0; line < (is_by_row ? size_.m : size_.k); ++line) {
    if (loops_.is_zero(lines.Row(line), length)) continue;
    if (end == first || end[-1].start + end[-1].count < line) *end++ = {line, 0, found};
    ++end[-1].count;
    ++found;
  }
  return {first, end};
}

double PackedProduct::SkippedShare(const KernelArgs& args, const float* a, const float* b) const {
  if (skips_ == Skips::kNothing) return 0;
  const int64_t lines = skips_ == Skips::kRows ? size_.m : size_.k;
  return 1 - static_cast<double>(CountOf(FindRuns(args, a, b))) / static_cast<double>(lines);
}

void PackedProduct::operator()(const KernelArgs& args, const float* a, const float* b,
                               const float* bias, float* c) const {
  const Run all_rows = {0, size_.m, 0};
  const Run all_depths = {0, size_.k, 0};
  std::span<const Run> rows(&all_rows, 1), depths(&all_depths, 1);
  if (skips_ != Skips::kNothing) (skips_ == Skips::kRows ? rows : depths) = FindRuns(args, a, b);
  int64_t filled = 0;
  for (const Run& run : rows) {
    std::fill(c + filled * size_.n, c + run.start * size_.n, 0);
    filled = run.start + run.count;
  }
  std::fill(c + filled * size_.n, c + size_.m * size_.n, 0);

  const int64_t area = size_.m * size_.n;
  const auto share = [](int64_t total, int64_t part, int64_t parts, int64_t step) {
    const int64_t each = RoundUp(CeilDiv(total, parts), step);
    return Range{std::min(total, part * each), std::min(total, (part + 1) * each)};
  };
  workers_.Share([&](int worker, int64_t item) {
    const int64_t k = item % grid_.k, n = item / grid_.k % grid_.n,
                  m = item / grid_.k / grid_.n % grid_.m;
    const int64_t matrix = item / grid_.k / grid_.n / grid_.m;
    Multiply(
        loops_,
        {{a + OffsetOf(matrix, batch_, a_batch_), a_matrix_[0], a_matrix_[1]},
         {b + OffsetOf(matrix, batch_, b_batch_), b_matrix_[0], b_matrix_[1]},
         k == 0 ? bias : nullptr,
         {k == 0 ? c + OffsetOf(matrix, batch_, c_batch_) : partial_sums_(args) + (k - 1) * area,
          size_.n},
         rows,
         depths,
         share(CountOf(rows), m, grid_.m, kTileRows),
         share(size_.n, n, grid_.n, loops_.panel_width),
         share(CountOf(depths), k, grid_.k, 1)},
        left_(args, worker), right_(args, worker));
  });
  for (int64_t k = 1; k < grid_.k; ++k) {
    for (const Run& run : rows) {
      float* sums = c + run.start * size_.n;
      std::transform(sums, sums + run.count * size_.n,
                     partial_sums_(args) + (k - 1) * area + run.start * size_.n, sums, std::plus());
    }
  }
}

void PackedProduct::Multiply(const GemmLoops<float>& loops, const Task& t, float* left,
                             float* right) {
  const int64_t width = loops.panel_width;
  const int64_t row_step = EvenPiece(t.rows.end - t.rows.begin, kBlockRows, kTileRows);
  const bool is_one_block = t.rows.end - t.rows.begin <= kBlockRows;
  const int64_t column_step =
      EvenPiece(t.columns.end - t.columns.begin, is_one_block ? kNarrowBlock : kWideBlock, width);
  const int64_t depth_step = EvenPiece(t.depths.end - t.depths.begin, kPackedDepth, 4);
  // If the depth is 0, the loop still runs once, to write the zeros or the bias.
  for (int64_t k = t.depths.begin; k == t.depths.begin || k < t.depths.end;
       k += std::max<int64_t>(depth_step, 1)) {
    const int64_t depth = std::min(depth_step, t.depths.end - k);
    for (int64_t column = t.columns.begin; column < t.columns.end; column += column_step) {
      const int64_t columns = std::min(column_step, t.columns.end - column);
      ForEachPiece(t.depth_runs, k, k + depth, [&](int64_t start, int64_t offset, int64_t count) {
        loops.pack_panels(t.b.At(start, column), count, columns, right + offset * width,
                          depth * width);
      });
      for (int64_t row = t.rows.begin; row < t.rows.end; row += row_step) {
        const int64_t end = std::min(row + row_step, t.rows.end);
        ForEachPiece(t.row_runs, row, end, [&](int64_t first, int64_t place, int64_t rows) {
          float* const block = left + place * kPackedPitch;
          if (!is_one_block || column == t.columns.begin) {
            ForEachPiece(
                t.depth_runs, k, k + depth, [&](int64_t start, int64_t offset, int64_t count) {
                  loops.copy(t.a.At(first, start), rows, count, {block + offset, kPackedPitch});
                });
          }
          const Strided<float> c = t.c.At(first, column);
          const Strided<const float> bias = {t.bias ? t.bias + column : nullptr, 0};
          loops.multiply_packed({rows, columns, depth}, block, right,
                                k == t.depths.begin ? bias : c, c);
        });
      }
    }
  }
}

SerialProduct::SerialProduct(KernelContext& context, int64_t most_columns, int workers)
    : left_(context, kBlockRows * kPackedPitch, workers),
      right_(context, PanelsFor(most_columns, loops_), workers) {}

void SerialProduct::operator()(const KernelArgs& args, int worker, ProductSize size,
                               Strided<const float> a, Strided<const float> b,
                               Strided<float> c) const {
  const PackedProduct::Run rows = {0, size.m, 0};
  const PackedProduct::Run depths = {0, size.k, 0};
  PackedProduct::Multiply(
      loops_, {a, b, nullptr, c, {&rows, 1}, {&depths, 1}, {0, size.m}, {0, size.n}, {0, size.k}},
      left_(args, worker), right_(args, worker));
}

}  // namespace ortt::cpu
