// Caches a device's freed blocks, because allocating and releasing are slow and wait for the
// device.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>

namespace ortt::gpu {

class Pool {
 public:
  // `acquire` returns null if the device is full. `release` does not throw.
  Pool(std::string device, std::function<void*(int64_t)> acquire,
       std::function<void(void*)> release)
      : device_(std::move(device)), acquire_(std::move(acquire)), release_(std::move(release)) {}

  // The block keeps `owner`, which holds this pool, alive.
  std::shared_ptr<void> Allocate(int64_t bytes, std::shared_ptr<const void> owner);
  void Trim();

 private:
  std::pair<int64_t, void*> Take(int64_t bytes);
  void ReleaseAll();

  std::string device_;
  std::function<void*(int64_t)> acquire_;
  std::function<void(void*)> release_;
  std::mutex mutex_;
  // By size, and then by address, so that a step that repeats gets the same blocks again.
  std::set<std::pair<int64_t, void*>> free_;
  int64_t free_bytes_ = 0, used_bytes_ = 0, most_used_bytes_ = 0;
};

}  // namespace ortt::gpu
