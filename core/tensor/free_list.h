// Bookkeeping of the free ranges in an address space, for the allocator and the arena planner.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace ortt {

class FreeList {
 public:
  // Takes `size` units from the start of the smallest range that holds them.
  std::optional<int64_t> Take(int64_t size);

  // Removes the range that ends at `end`, and returns its start; or `end` if there is none.
  int64_t TakeTail(int64_t end);

  // Adds a range, and joins it with its neighbours.
  void Give(int64_t start, int64_t size);

  // Sizes by start.
  const std::map<int64_t, int64_t>& ranges() const { return by_start_; }

 private:
  void Insert(int64_t start, int64_t size);
  void Erase(int64_t start, int64_t size);

  std::map<int64_t, int64_t> by_start_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
};

}  // namespace ortt
