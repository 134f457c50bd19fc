#include "core/tensor/free_list.h"

namespace ortt {

std::optional<int64_t> FreeList::Take(int64_t size) {
  const auto fit = by_size_.lower_bound({size, INT64_MIN});
  if (fit == by_size_.end()) return std::nullopt;
  const auto [available, start] = *fit;
  Erase(start, available);
  if (available > size) Insert(start + size, available - size);
  return start;
}

int64_t FreeList::TakeTail(int64_t end) {
  const auto after = by_start_.lower_bound(end);
  if (after == by_start_.begin()) return end;
  const auto [start, size] = *std::prev(after);
  if (start + size != end) return end;
  Erase(start, size);
  return start;
}

void FreeList::Give(int64_t start, int64_t size) {
  int64_t end = start + size;
  if (const auto after = by_start_.find(end); after != by_start_.end()) {
    end += after->second;
    Erase(after->first, after->second);
  }
  start = TakeTail(start);
  Insert(start, end - start);
}

void FreeList::Insert(int64_t start, int64_t size) {
  by_start_.emplace(start, size);
  by_size_.emplace(size, start);
}

void FreeList::Erase(int64_t start, int64_t size) {
  by_start_.erase(start);
  by_size_.erase({size, start});
}

}  // namespace ortt
