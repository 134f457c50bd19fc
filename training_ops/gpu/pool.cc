#include "training_ops/gpu/pool.h"

#include <algorithm>
#include <bit>

#include "core/base/dims.h"
#include "core/base/error.h"
#include "core/tensor/allocator.h"

namespace ortt::gpu {
namespace {

// Rounds up to one of sixteen size classes for each power of two, so that a freed block can be
// reused for a slightly different shape.
int64_t Rounded(int64_t bytes) {
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 16);
  return RoundUp(std::max<int64_t>(bytes, 1), std::max<int64_t>(step, 512));
}

}  // namespace

std::shared_ptr<void> Pool::Allocate(int64_t bytes, std::shared_ptr<const void> owner) {
  const auto block = Take(Rounded(bytes));
  return {block.second, [this, block, owner = std::move(owner)](void*) {
            const std::scoped_lock lock(mutex_);
            free_.insert(block);
            free_bytes_ += block.first;
            used_bytes_ -= block.first;
          }};
}

void Pool::Trim() {
  const std::scoped_lock lock(mutex_);
  ReleaseAll();
  most_used_bytes_ = used_bytes_;
}

std::pair<int64_t, void*> Pool::Take(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  std::pair<int64_t, void*> block = {bytes, nullptr};
  if (const auto fit = free_.lower_bound(block); fit != free_.end() && fit->first / 2 < bytes) {
    block = *fit;
    free_bytes_ -= block.first;
    free_.erase(fit);
  } else {
    // When shapes keep changing, the pool fills with blocks that will never be reused.
    if (free_bytes_ / 2 > most_used_bytes_) ReleaseAll();
    block.second = acquire_(bytes);
  }
  if (!block.second) {
    ReleaseAll();
    block.second = acquire_(bytes);
  }
  if (!block.second) {
    throw OutOfMemory(Format("{} is out of memory: it has no block of {} bytes, with {} in use",
                             device_, bytes, used_bytes_));
  }
  used_bytes_ += block.first;
  most_used_bytes_ = std::max(most_used_bytes_, used_bytes_);
  return block;
}

void Pool::ReleaseAll() {
  for (const auto& [bytes, block] : free_) release_(block);
  free_.clear();
  free_bytes_ = 0;
}

}  // namespace ortt::gpu
