// Compiles each kernel's source once. A compiler is slow to start, so it gets many at a time.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "training_ops/gpu/driver.h"

namespace ortt::gpu {

// The work of a launch, in terms that hold for work-groups of any size.
struct Grid {
  // A group has as many whole teams as fit in it. A team that is too wide shrinks to the group.
  int64_t Groups(int64_t lanes) const {
    return repeats * CeilDiv(teams, std::max<int64_t>(lanes / team_size, 1));
  }

  int64_t teams = 0;
  int64_t team_size = 1;  // A power of two.
  int64_t repeats = 1;
};

class KernelCache {
 public:
  struct Entry {
    std::string name;
    std::string source;
    int64_t lanes = 0;  // What it is compiled for, or will be next.
    std::atomic<void*> compiled = nullptr;
  };

  explicit KernelCache(std::shared_ptr<Driver> driver)
      : driver_(std::move(driver)), lanes_(driver_->capabilities().lanes) {}

  Driver& driver() const { return *driver_; }

  // `text` is a kernel's parameters and body, and `title` a word for profilers. Nothing is compiled
  // yet.
  Entry& Declare(const std::string& title, const std::string& text);

  // On a kernel's first launch, all that have been declared are compiled. One that does not compile
  // fails its own launches only.
  void Launch(Entry& kernel, const Grid& grid, std::span<const Argument> arguments);

  // Of every kernel so far, without the prelude.
  std::vector<std::string> Sources();

 private:
  void Prepare(Entry& kernel);
  void Compile(const std::vector<Entry*>& kernels);

  std::shared_ptr<Driver> driver_;
  int64_t lanes_;
  std::mutex mutex_;
  std::map<std::string, Entry> entries_;  // By text.
  std::vector<Entry*> pending_;
};

}  // namespace ortt::gpu
