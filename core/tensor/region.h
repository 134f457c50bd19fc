// Sets of positions, such as the bytes of a tensor that a run needs, stored as intervals.
#pragma once

#include <vector>

#include "core/tensor/layout.h"

namespace ortt {

class Region {
 public:
  struct Interval {
    int64_t begin, end;

    bool operator==(const Interval&) const = default;
  };

  Region() = default;
  Region(int64_t begin, int64_t end) { Append(begin, end); }
  // The intervals may overlap, and be in any order.
  explicit Region(std::vector<Interval> intervals);

  // The positions in [0, count) for which `has(position)` is true.
  template <typename Predicate>
  static Region Where(int64_t count, Predicate has) {
    Region region;
    for (int64_t position = 0; position < count; ++position) {
      if (has(position)) region.Append(position, position + 1);
    }
    return region;
  }

  // The new interval may be empty. It must not begin before the last one does.
  void Append(int64_t begin, int64_t end);

  // The intervals are in order, and neither touch nor overlap.
  auto begin() const { return intervals_.begin(); }
  auto end() const { return intervals_.end(); }
  bool empty() const { return intervals_.empty(); }

  // The number of positions.
  int64_t count() const;
  // The position that has `index` others before it, or the region's end if there is none.
  int64_t operator[](int64_t index) const;
  bool Covers(int64_t begin, int64_t end) const;

  Region Shifted(int64_t offset) const;
  // Each position becomes a block of `size` positions.
  Region Scaled(int64_t size) const;
  // Of `count` adjacent blocks of `size` positions, the first at 0: those that the region overlaps.
  Region BlocksTouched(int64_t count, int64_t size) const;
  // Of such blocks that begin `stride` apart: those that lie wholly inside the region.
  Region BlocksInside(int64_t count, int64_t size, int64_t stride) const;

  friend Region operator|(const Region& a, const Region& b);
  friend Region operator&(const Region& a, const Region& b);
  friend Region operator-(const Region& a, const Region& b);
  bool operator==(const Region&) const = default;

 private:
  std::vector<Interval> intervals_;
};

// The bytes that hold these elements of a tensor, from its first element's address. Elements are
// numbered in row-major order. The result may include the gaps between them, if those are small or
// very many.
Region Footprint(const Layout& layout, const Region& elements);
Region Footprint(const Layout& layout);

}  // namespace ortt
