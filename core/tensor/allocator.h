// Sources of tensor memory.
#pragma once

#include <cstdint>
#include <memory>
#include <new>
#include <string>

namespace ortt {

// Every block, and every buffer inside an arena, starts on a cache line.
inline constexpr int64_t kAlignment = 64;

// A std::bad_alloc that says what ran out.
class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(const std::string& message)
      : message_(std::make_shared<const std::string>(message)) {}

  const char* what() const noexcept override { return message_->c_str(); }

 private:
  std::shared_ptr<const std::string> message_;  // Copying an exception must not throw.
};

class Allocator {
 public:
  virtual ~Allocator() = default;

  // Throws std::bad_alloc. A block may outlive its allocator, and be freed on any thread.
  virtual std::shared_ptr<void> Allocate(int64_t bytes) = 0;

  // Returns the memory that no block uses to the system.
  virtual void Trim() = 0;
};

// Host memory that is kept when freed, so that a steady training step takes no page faults.
std::shared_ptr<Allocator> MakeCachingAllocator();

// Host memory from the heap, for constants that are small and live long.
Allocator& HeapAllocator();

}  // namespace ortt
