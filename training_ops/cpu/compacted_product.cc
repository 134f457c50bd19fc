#include "training_ops/cpu/compacted_product.h"

#include <algorithm>

namespace ortt::cpu {
namespace {

// Counts of rows are rounded up to this, so that a few sizes serve every mask.
constexpr int64_t kRowStep = 16;

}  // namespace

CompactedProduct::CompactedProduct(KernelContext& context, const ProductLayouts& layouts,
                                   bool skips_depths)
    : layouts_(layouts),
      threads_(context.threads()),
      left_(context, layouts.a.count()),
      right_(context, skips_depths ? layouts.b.count() : 0) {}

void CompactedProduct::operator()(const KernelArgs& args, const PackedProduct::Operands& x) const {
  const Region& lines = x.rows ? *x.rows : *x.depths;
  const int64_t total = layouts_.a.shape[x.rows ? 0 : 1];
  const int64_t count = std::min(RoundUp(std::max<int64_t>(lines.count(), 1), kRowStep), total);
  ProductLayouts part = layouts_;
  if (x.rows) {
    part.a = Compact(part.a, x.a, lines, count, left_(args));
    part.c.shape[0] = count;
  } else {
    const Dims swap = {1, 0};
    part.a = Compact(part.a.Permuted(swap), x.a, lines, count, left_(args)).Permuted(swap);
    part.b = Compact(part.b, x.b, lines, count, right_(args));
  }
  MultiplyInOneDnn(part, left_(args), x.rows ? x.b : right_(args), x.bias, x.c, threads_);
  if (x.rows) Spread(lines, x.c);
}

Layout CompactedProduct::Compact(const Layout& layout, const void* data, const Region& rows,
                                 int64_t count, uint16_t* to) const {
  const int64_t length = layout.shape[1], kept = rows.count();
  Workers(threads_, kept, length / 4).Split([&](int, int64_t begin, int64_t end) {
    uint16_t* next = to + begin * length;
    for (const auto [first, last] : rows& Region(rows[begin], rows[end])) {
      for (int64_t row = first; row < last; ++row)
        next =
            std::copy_n(static_cast<const uint16_t*>(data) + row * layout.strides[0], length, next);
    }
  });
  std::fill(to + kept * length, to + count * length, 0);
  return Layout::RowMajor(layout.dtype, {count, length});
}

// Moves the first rows of `c` to their places. It begins at the last, so none is overwritten early.
void CompactedProduct::Spread(const Region& rows, float* c) const {
  const int64_t columns = layouts_.c.shape[1], kept = rows.count();
  Workers(threads_, columns, kept / 2).Split([&](int, int64_t begin, int64_t end) {
    int64_t from = kept;
    for (auto interval = rows.end(); interval != rows.begin();) {
      const auto [first, last] = *--interval;
      for (int64_t row = last - 1; row >= first && --from < row; --row)
        std::copy(c + from * columns + begin, c + from * columns + end, c + row * columns + begin);
    }
  });
}

}  // namespace ortt::cpu
