#include "test/mock_cuda/card.h"

#include <sys/mman.h>

#include <utility>

// NOLINTBEGIN(performance-no-int-to-ptr, readability-identifier-naming)
namespace ortt::mock {

uint64_t Card::Allocate(size_t bytes) {
  if (bytes > kMemoryBytes - used_bytes) return 0;
  void* const host = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (host == MAP_FAILED) return 0;
  used_bytes += bytes;
  return blocks.emplace(reinterpret_cast<uint64_t>(host) + kAddressShift, bytes).first->first;
}

bool Card::Free(uint64_t block) {
  const auto found = blocks.extract(block);
  if (!found) return false;
  used_bytes -= found.mapped();
  return munmap(reinterpret_cast<void*>(block - kAddressShift), found.mapped()) == 0;
}

char* Card::Reach(uint64_t start, size_t bytes) const {
  const auto after = blocks.upper_bound(start);
  if (after == blocks.begin()) return nullptr;
  const auto& [block, size] = *std::prev(after);
  return start + bytes <= block + size ? reinterpret_cast<char*>(start - kAddressShift) : nullptr;
}

Locked::Locked() {
  // Never destroyed, since torch frees memory while the process exits.
  static auto* const card = new Card();
  static auto* const mutex = new std::recursive_mutex();
  card_ = card;
  lock_ = std::unique_lock(*mutex);
}

int& Contexts() {
  thread_local int count = 0;
  return count;
}

bool Queue(void* stream, std::function<bool()> work) {
  const Locked card;
  if (Contexts() == 0 || card->capturing_streams.contains(stream)) return false;
  if (const auto recording = card->recordings.find(stream); recording != card->recordings.end())
    return recording->second.push_back(std::move(work)), true;
  card->used_streams.insert(stream);
  return work();
}

void Finish(void* stream) {
  const Locked card;
  card->busy_streams.erase(stream);
  std::erase_if(card->unfinished_events, [&](const auto& entry) { return entry.second == stream; });
}

// The functions that tests call to control and inspect the mock.
extern "C" {

char* mock_reach(uint64_t start, size_t bytes) { return Locked()->Reach(start, bytes); }
void mock_keep_busy(void* stream) { Locked()->busy_streams.insert(stream); }
void mock_limit_lanes(int lanes) { Locked()->most_lanes = lanes; }
void mock_refuse_kernels_with(const char* text) { Locked()->refused_text = text; }
size_t mock_blocks() { return Locked()->blocks.size(); }
size_t mock_bytes_moved() { return Locked()->bytes_moved; }

// Each of these reports what has happened since the same query was last made.
bool mock_multiplied_with_bits(int bits) { return Locked()->precisions.erase(bits) == 1; }
int mock_calls(const char* name) { return std::exchange(Locked()->calls[name], 0); }
bool mock_used_only_stream(void* stream) {
  return std::exchange(Locked()->used_streams, {}) == std::set{stream};
}

}  // extern "C"

}  // namespace ortt::mock
// NOLINTEND(performance-no-int-to-ptr, readability-identifier-naming)
