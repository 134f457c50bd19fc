// Compiles each kernel's source once. Compilers are slow to start, so kernels are compiled in
// batches.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "training_ops/gpu/driver.h"

namespace ortt::gpu {

// The size of a launch, independent of the work-group size. A team is a set of lanes that cooperate
// on one result.
struct Grid {
  // A work-group holds as many whole teams as fit. A team that is larger than a group is reduced to
  // the group's size.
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
    int64_t lanes = 0;  // The work-group size that it was compiled for, or the next one to try.
    std::atomic<void*> compiled = nullptr;
  };

  explicit KernelCache(std::shared_ptr<Driver> driver)
      : driver_(std::move(driver)), lanes_(driver_->capabilities().lanes) {}

  Driver& driver() const { return *driver_; }

  // Registers a kernel without compiling it. `text` is its parameters and body, and `title` is a
  // word that identifies it in profilers.
  Entry& Declare(const std::string& title, const std::string& text);

  // The first launch of a kernel compiles all the kernels declared so far. If one of them does not
  // compile, only its own launches fail.
  void Launch(Entry& kernel, const Grid& grid, std::span<const Argument> arguments);

  // The source of every kernel declared so far, without the prelude.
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
