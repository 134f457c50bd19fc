// Compiles each kernel's source once. Compilers are slow to start, so kernels are compiled in
// batches.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <set>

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
    std::weak_ptr<Entry> handle;
  };

  explicit KernelCache(std::shared_ptr<Driver> driver)
      : driver_(std::move(driver)), capabilities_(driver_->capabilities()) {}

  Driver& driver() const { return *driver_; }
  const Capabilities& capabilities() const { return capabilities_; }

  // Registers a kernel without compiling it. `text` is its parameters and body, and `title` is a
  // word that identifies it in profilers.
  std::shared_ptr<Entry> Declare(const std::string& title, const std::string& text);

  // The size of the kernel's work-groups. If the kernel is new, this compiles it with all the other
  // new ones that are still held. If one of them does not compile, only its own launches fail.
  int64_t LanesOf(Entry& kernel);
  void Launch(const Entry& kernel, int64_t groups, std::span<const Argument> arguments);

  // The source of every kernel that is compiled or held, without the prelude.
  std::vector<std::string> Sources();

 private:
  void Prepare(Entry& kernel);
  void Compile(const std::vector<Entry*>& kernels);

  std::shared_ptr<Driver> driver_;
  Capabilities capabilities_;
  std::mutex mutex_;
  std::map<std::string, Entry> entries_;  // By text.
  std::set<std::weak_ptr<Entry>, std::owner_less<>> pending_;
};

}  // namespace ortt::gpu
