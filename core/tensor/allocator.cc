#include "core/tensor/allocator.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <new>
#include <vector>

#include "core/base/dims.h"
#include "core/base/error.h"
#include "core/tensor/free_list.h"

namespace ortt {
namespace {

// Locked across a fork, or the child could inherit it locked by a thread that the child lacks.
std::mutex& CacheMutex() {
  static std::mutex mutex;
  [[maybe_unused]] static const int registration =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return mutex;
}

// Blocks are cut from large mappings, whose pages cost nothing until they are touched. Freed
// neighbours join, so memory passes between tensors of different sizes.
class CachingAllocator final : public Allocator,
                               public std::enable_shared_from_this<CachingAllocator> {
 public:
  ~CachingAllocator() override {
    for (const auto& [start, size] : mappings_) munmap(start, size);
  }

  std::shared_ptr<void> Allocate(int64_t bytes) override {
    const int64_t size = RoundUp(std::max<int64_t>(bytes, 1), kAlignment);
    const int64_t start = Take(size);
    return {ToPointer(start), [self = shared_from_this(), start, size](void*) {
              const std::scoped_lock lock(CacheMutex());
              self->free_.Give(start, size);
            }};
  }

  void Trim() override {
    const std::scoped_lock lock(CacheMutex());
    const int64_t page = sysconf(_SC_PAGESIZE);
    for (const auto& [start, size] : free_.ranges()) {
      const int64_t first = RoundUp(start, page);
      const int64_t last = (start + size) / page * page;
      if (first < last) madvise(ToPointer(first), last - first, MADV_DONTNEED);
    }
  }

 private:
  static constexpr int64_t kMappingBytes = int64_t{1} << 30;

  static void* ToPointer(int64_t address) {
    return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  int64_t Take(int64_t size) {
    const std::scoped_lock lock(CacheMutex());
    if (const auto start = free_.Take(size)) return *start;
    // Under a limit on address space, a mapping of the exact size may still succeed.
    if (!Map(RoundUp(size, kMappingBytes)) && !Map(size)) {
      throw OutOfMemory(Format("out of memory: the system refuses {} bytes more", size));
    }
    return *free_.Take(size);
  }

  bool Map(int64_t size) {
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return false;  // NOLINT(performance-no-int-to-ptr)
    madvise(start, size, MADV_HUGEPAGE);
    mappings_.emplace_back(start, size);
    free_.Give(reinterpret_cast<int64_t>(start), size);
    return true;
  }

  FreeList free_;
  std::vector<std::pair<void*, int64_t>> mappings_;
};

class Heap final : public Allocator {
 public:
  std::shared_ptr<void> Allocate(int64_t bytes) override {
    constexpr std::align_val_t kAligned{kAlignment};
    return {::operator new(bytes, kAligned),
            [](void* block) { ::operator delete(block, kAligned); }};
  }

  void Trim() override {}
};

}  // namespace

Allocator& HeapAllocator() {
  static Heap heap;
  return heap;
}

std::shared_ptr<Allocator> MakeCachingAllocator() { return std::make_shared<CachingAllocator>(); }

}  // namespace ortt
