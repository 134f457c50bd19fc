#include "core/tensor/region.h"

#include <algorithm>
#include <cstdlib>

namespace ortt {
namespace {

using Intervals = std::vector<Region::Interval>;

// Collects the bytes of ranges of elements. A range is cut into boxes, which are whole on every
// axis after their first.
class FootprintWalk {
 public:
  explicit FootprintWalk(const Layout& layout)
      : layout_(layout), element_size_(SizeOf(layout.dtype)) {}

  Region Of(const Region& elements) && {
    for (const auto [begin, end] : elements) AddRange(0, layout_.count(), 0, begin, end);
    return Region(std::move(found_));
  }

 private:
  static constexpr int64_t kLeastGapBytes = 128;
  static constexpr int64_t kMostPieces = 1024;

  struct Axis {
    int64_t stride, size;
  };

  // [begin, end) lies within the block of `count` elements at `offset` whose first axis is `axis`.
  void AddRange(int64_t axis, int64_t count, int64_t offset, int64_t begin, int64_t end) {
    if (begin == end) return;
    const int64_t inner = count / layout_.shape[axis], stride = layout_.strides[axis];
    const int64_t first = CeilDiv(begin, inner), last = end / inner;
    const auto add_within = [&](int64_t index, int64_t from, int64_t to) {
      AddRange(axis + 1, inner, offset + index * stride, from - index * inner, to - index * inner);
    };
    if (first > last) return add_within(last, begin, end);
    add_within(first - 1, begin, first * inner);
    if (first < last) AddBox(axis, offset + first * stride, last - first);
    add_within(last, last * inner, end);
  }

  void AddBox(int64_t first_axis, int64_t offset, int64_t first_size) {
    axes_.clear();
    int64_t pieces = 1;
    for (int64_t axis = first_axis; axis < layout_.rank(); ++axis) {
      const int64_t size = axis == first_axis ? first_size : layout_.shape[axis];
      const int64_t stride = layout_.strides[axis];
      if (size == 1 || stride == 0) continue;
      if (stride < 0) offset += (size - 1) * stride;
      axes_.push_back({std::abs(stride), size});
      pieces *= size;
    }
    std::ranges::sort(axes_, std::greater(), &Axis::stride);
    int64_t extent = 1;
    for (; !axes_.empty(); axes_.pop_back()) {
      const auto [stride, size] = axes_.back();
      if ((stride - extent) * element_size_ >= kLeastGapBytes && pieces <= kMostPieces) break;
      extent += (size - 1) * stride;
      pieces /= size;
    }
    AddPieces(0, offset, extent);
  }

  void AddPieces(size_t axis, int64_t offset, int64_t extent) {
    if (axis == axes_.size())
      return found_.push_back({offset * element_size_, (offset + extent) * element_size_});
    for (int64_t index = 0; index < axes_[axis].size; ++index)
      AddPieces(axis + 1, offset + index * axes_[axis].stride, extent);
  }

  const Layout& layout_;
  int64_t element_size_;
  std::vector<Axis> axes_;
  Intervals found_;
};

}  // namespace

Region::Region(Intervals intervals) {
  std::ranges::sort(intervals, {}, &Interval::begin);
  for (const auto [begin, end] : intervals) Append(begin, end);
}

void Region::Append(int64_t begin, int64_t end) {
  if (begin >= end) return;
  if (empty() || intervals_.back().end < begin) return intervals_.push_back({begin, end});
  intervals_.back().end = std::max(intervals_.back().end, end);
}

int64_t Region::count() const {
  int64_t total = 0;
  for (const auto [begin, end] : intervals_) total += end - begin;
  return total;
}

int64_t Region::operator[](int64_t index) const {
  for (const auto [begin, end] : intervals_) {
    if (index < end - begin) return begin + index;
    index -= end - begin;
  }
  return empty() ? 0 : intervals_.back().end;
}

bool Region::Covers(int64_t begin, int64_t end) const {
  const auto next = std::ranges::upper_bound(intervals_, begin, {}, &Interval::end);
  return begin >= end || (next != intervals_.end() && next->begin <= begin && end <= next->end);
}

Region Region::Shifted(int64_t offset) const {
  Region shifted = *this;
  for (Interval& interval : shifted.intervals_)
    interval = {interval.begin + offset, interval.end + offset};
  return shifted;
}

Region Region::Scaled(int64_t size) const {
  Region scaled;
  for (const auto [begin, end] : intervals_) scaled.Append(begin * size, end * size);
  return scaled;
}

Region Region::BlocksTouched(int64_t count, int64_t size) const {
  Region blocks;
  for (const auto [begin, end] : intervals_) {
    if (end > 0)
      blocks.Append(std::max<int64_t>(begin, 0) / size, std::min(count, CeilDiv(end, size)));
  }
  return blocks;
}

Region Region::BlocksInside(int64_t count, int64_t size, int64_t stride) const {
  Region blocks;
  for (const auto [begin, end] : intervals_) {
    if (end < size) continue;
    blocks.Append(CeilDiv(std::max<int64_t>(begin, 0), stride),
                  std::min(count, (end - size) / stride + 1));
  }
  return blocks;
}

Region operator|(const Region& a, const Region& b) {
  Region both;
  for (auto x = a.begin(), y = b.begin(); x != a.end() || y != b.end();) {
    const auto next = y == b.end() || (x != a.end() && x->begin < y->begin) ? x++ : y++;
    both.Append(next->begin, next->end);
  }
  return both;
}

Region operator&(const Region& a, const Region& b) {
  Region shared;
  for (auto x = a.begin(), y = b.begin(); x != a.end() && y != b.end();) {
    shared.Append(std::max(x->begin, y->begin), std::min(x->end, y->end));
    ++(x->end < y->end ? x : y);
  }
  return shared;
}

Region operator-(const Region& a, const Region& b) {
  Region outside;
  int64_t from = INT64_MIN;
  for (const auto [begin, end] : b) outside.Append(std::exchange(from, end), begin);
  outside.Append(from, INT64_MAX);
  return a & outside;
}

Region Footprint(const Layout& layout, const Region& elements) {
  if (layout.IsRowMajor()) return elements.Scaled(SizeOf(layout.dtype));
  return FootprintWalk(layout).Of(elements);
}

Region Footprint(const Layout& layout) {
  const auto [first, bytes] = layout.Span();
  if (bytes <= layout.bytes()) return {first, first + bytes};
  return Footprint(layout, {0, layout.count()});
}

}  // namespace ortt
