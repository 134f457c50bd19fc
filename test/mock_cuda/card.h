// The state of the stand-in for a CUDA card: one of compute capability 9.0, whose work runs on the
// CPU at once. It refuses what a real one would: a call with no context, memory that is not the
// device's, a pitch that is too small. It says nothing about speed, or about races between threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace ortt::mock {

// Each library that is built on this card defines its size.
extern const size_t kMemoryBytes;

// A device address is a host address plus this, so the host crashes if it touches one.
inline constexpr uint64_t kAddressShift = uint64_t{1} << 56;

struct Card {
  // Zero if the card is full.
  uint64_t Allocate(size_t bytes);
  bool Free(uint64_t block);

  // The host's view of device memory. Null unless the range lies within one block.
  char* Reach(uint64_t start, size_t bytes) const;
  char* Reach(const void* start, size_t bytes) const {
    return Reach(reinterpret_cast<uint64_t>(start), bytes);
  }

  std::map<uint64_t, size_t> blocks;
  size_t used_bytes = 0;

  // A busy stream's events stay unfinished until something waits for the stream.
  std::set<void*> busy_streams;
  std::map<void*, void*> unfinished_events;  // With the stream of each.
  std::set<void*> capturing_streams;         // By torch, whose graphs hold nothing.

  // The work that each of the driver's own captures has recorded so far.
  using Graph = std::vector<std::function<bool()>>;
  std::map<void*, Graph> recordings;

  // What the driver and cuBLAS have been asked for, which tests read.
  std::set<void*> used_streams;
  std::set<int> precisions;
  size_t bytes_moved = 0;
  std::map<std::string, int> calls;  // By the name of a function, or of one of our kernels.

  // Tests set these to simulate a less capable card.
  int most_lanes = 1024;
  const char* refused_text = nullptr;  // A kernel with this text in it fails to compile.
};

// The card, locked for as long as this lives.
class Locked {
 public:
  Locked();
  Card* operator->() const { return card_; }

 private:
  Card* card_;
  std::unique_lock<std::recursive_mutex> lock_;
};

// How many contexts this thread has pushed.
int& Contexts();

// Runs the work at once, or records it if the stream is recording. False if it fails, if there is
// no context, or if torch is capturing the stream.
bool Queue(void* stream, std::function<bool()> work);

void Finish(void* stream);

}  // namespace ortt::mock
