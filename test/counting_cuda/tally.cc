#include "test/counting_cuda/tally.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <sstream>
#include <string>
#include <utility>

#include "test/mock_cuda/card.h"

namespace ortt {

const size_t mock::kMemoryBytes = size_t{80} << 30;

namespace counting {
namespace {

constexpr size_t kWrittenBytes = 1 << 20;

struct Counts {
  std::map<std::string, int> launches;
  int stalls = 0, event_waits = 0;
  double operations = 0, half_operations = 0;
};

struct Tally {
  Counts counts;
  // A place in the queue is the number of launches before it.
  int64_t end = 0, finished = 0;
  std::map<void*, int64_t> events;
  std::map<const void*, size_t> pinned;
};

// The argument shows that the caller holds the card's lock, which guards the tally too.
Tally& TallyOf(const mock::Locked&) {
  static auto* const tally = new Tally();  // Never destroyed, like the card.
  return *tally;
}

// The torch operator that this thread is in, if any.
std::string& Caller() {
  thread_local std::string name;
  return name;
}

void WaitUntil(Tally& tally, int64_t place) {
  if (place <= tally.finished) return;
  ++(place == tally.end ? tally.counts.stalls : tally.counts.event_waits);
  tally.finished = place;
}

bool IsPinned(const Tally& tally, const void* address) {
  const auto after = tally.pinned.upper_bound(address);
  if (after == tally.pinned.begin()) return false;
  const auto& [block, bytes] = *std::prev(after);
  return std::less<const void*>()(address, static_cast<const char*>(block) + bytes);
}

}  // namespace

void Launch(std::string_view name) {
  const mock::Locked card;
  ++TallyOf(card).counts.launches[(Caller().empty() ? "" : Caller() + ": ").append(name)];
  ++TallyOf(card).end;
}

void AddArithmetic(double operations, bool is_half) {
  const mock::Locked card;
  TallyOf(card).counts.operations += operations;
  if (is_half) TallyOf(card).counts.half_operations += operations;
}

bool Copy(void* to, const void* from, size_t bytes, Direction direction) {
  const mock::Locked card;
  if (direction != Direction::kToHost) to = card->Reach(to, bytes);
  if (direction != Direction::kToDevice) from = card->Reach(from, bytes);
  if (!to || !from) return false;
  std::memmove(to, from, std::min(bytes, kWrittenBytes));
  Launch(direction == Direction::kToHost     ? "copy to host"
         : direction == Direction::kToDevice ? "copy to device"
                                             : "copy on device");
  if (direction == Direction::kToHost && !IsPinned(TallyOf(card), to)) WaitForAll();
  return true;
}

bool Fill(void* to, std::string_view pattern, size_t repeats) {
  const size_t bytes = pattern.size() * repeats;
  char* const host = mock::Locked()->Reach(to, bytes);
  if (!host) return false;
  for (size_t i = 0; i < std::min(bytes, kWrittenBytes); ++i) host[i] = pattern[i % pattern.size()];
  Launch("memset");
  return true;
}

void* AllocatePinned(size_t bytes) {
  const mock::Locked card;
  void* const block = std::calloc(bytes, 1);
  TallyOf(card).pinned[block] = bytes;
  return block;
}

void FreePinned(void* block) {
  const mock::Locked card;
  TallyOf(card).pinned.erase(block);
  std::free(block);
}

void WaitForAll() {
  const mock::Locked card;
  WaitUntil(TallyOf(card), TallyOf(card).end);
}

void Record(void* event) {
  const mock::Locked card;
  TallyOf(card).events[event] = TallyOf(card).end;
}

void WaitFor(void* event) {
  const mock::Locked card;
  WaitUntil(TallyOf(card), TallyOf(card).events[event]);
}

bool IsFinished(void* event) {
  const mock::Locked card;
  return TallyOf(card).events[event] <= TallyOf(card).finished;
}

// The functions that benchmarks/counting_card.py calls.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

void counting_set_caller(const char* name) { Caller() = name; }
void counting_launch(const char* name) { Launch(name); }
void counting_add_arithmetic(double operations, bool is_half) {
  AddArithmetic(operations, is_half);
}

// The counts since the last call, as JSON that stays valid until the next.
const char* counting_take() {
  const mock::Locked card;
  const Counts counts = std::exchange(TallyOf(card).counts, {});
  std::ostringstream json;
  json << std::fixed << R"({"stalls": )" << counts.stalls << R"(, "event_waits": )"
       << counts.event_waits << R"(, "operations": )" << counts.operations
       << R"(, "half_operations": )" << counts.half_operations << R"(, "launches": {)";
  const char* separator = "";
  for (const auto& [name, count] : counts.launches)
    json << std::exchange(separator, ", ") << '"' << name << "\": " << count;
  static std::string text;
  text = json.str() + "}}";
  return text.c_str();
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace counting
}  // namespace ortt
