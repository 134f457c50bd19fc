// Compiles each kernel's source once. A compiler is slow to start, so it gets many at a time.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "training_ops/gpu/driver.h"

namespace ortt::gpu {

class KernelCache {
 public:
  struct Entry {
    std::string name;
    std::string source;
    std::atomic<void*> compiled = nullptr;
  };

  explicit KernelCache(std::shared_ptr<Driver> driver) : driver_(std::move(driver)) {}

  Driver& driver() const { return *driver_; }

  // `text` is a kernel's parameters and body, and `title` a word for profilers. Nothing is compiled
  // yet.
  const Entry& Declare(const std::string& title, const std::string& text);

  // On a kernel's first launch, all that have been declared are compiled.
  void Launch(const Entry& kernel, int64_t groups, std::span<const Argument> arguments);

  // Of every kernel so far, without the prelude.
  std::vector<std::string> Sources();

 private:
  void CompilePending();

  std::shared_ptr<Driver> driver_;
  std::mutex mutex_;
  std::map<std::string, Entry> entries_;  // By text.
  std::vector<Entry*> pending_;
};

}  // namespace ortt::gpu
