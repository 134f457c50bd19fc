#include "core/runtime/memory_planner.h"

#include <algorithm>
#include <numeric>

#include "core/base/switches.h"
#include "core/tensor/free_list.h"

namespace ortt {
namespace {

using Kind = Buffer::Kind;

// The arena stays allocated for the whole run. A temporary this large gets its own block, so that
// it can share memory with saved tensors, unless its allocator cannot split and join blocks.
constexpr int64_t kLeastOwnBlock = 1 << 20;

template <typename Visitor>
void ForEachPlace(Plan& plan, Visitor visit) {
  const auto visit_placed = [&](Place& place, int step) {
    if (place.buffer >= 0) visit(place, step);
  };
  int index = 0;
  for (Step& step : plan.steps) {
    for (Place& place : step.inputs) visit_placed(place, index);
    for (Place& place : step.outputs) visit_placed(place, index);
    visit_placed(step.scratch, index++);
  }
  for (Plan::Output& output : plan.outputs) visit_placed(output.place, index);
}

void FindLifetimes(Plan& plan) {
  for (Buffer& buffer : plan.buffers) buffer.first_step = buffer.last_step = -1;
  ForEachPlace(plan, [&](const Place& place, int step) {
    Buffer& buffer = plan.buffers[place.buffer];
    if (buffer.first_step < 0) buffer.first_step = step;
    buffer.last_step = step;
  });
}

// Prefers to write the nth output over the nth donated input, so that state is updated in place.
void PutHeirsFirst(const Plan& plan, std::vector<InPlaceOffer>& offers) {
  std::vector<int> heir(plan.buffers.size(), -1);
  for (size_t buffer = 0, next = 0; buffer < heir.size() && next < plan.outputs.size(); ++buffer) {
    if (plan.buffers[buffer].is_donated) heir[buffer] = plan.outputs[next++].place.buffer;
  }
  std::ranges::stable_sort(offers, {}, [&](const InPlaceOffer& offer) {
    const auto& [step, output, input] = offer;
    return std::pair(step, heir[input] != output);
  });
}

void TakeOffers(Plan& plan, std::vector<InPlaceOffer> offers) {
  PutHeirsFirst(plan, offers);
  std::vector<int> home(plan.buffers.size());
  std::iota(home.begin(), home.end(), 0);
  for (const auto& [step, output, input] : offers) {
    Buffer& reused = plan.buffers[home[input]];
    const Buffer& result = plan.buffers[output];
    // An output that is never read must not make the buffer that it overwrites look free again.
    if (home[output] != output || result.last_step == step) continue;
    if (reused.last_step != step || reused.bytes != result.bytes) continue;
    if (reused.kind != Kind::kArena && !reused.is_donated) continue;
    if (!reused.is_donated) reused.kind = result.kind;
    plan.changes_inputs |= reused.is_donated;
    reused.last_step = result.last_step;
    home[output] = home[input];
  }
  ForEachPlace(plan, [&](Place& place, int) { place.buffer = home[place.buffer]; });
}

int64_t RoomFor(const Buffer& buffer) {
  return RoundUp(std::max<int64_t>(buffer.bytes, 1), kAlignment);
}

// Gives each arena buffer an offset, and returns the arena's size.
int64_t LayOutArena(Plan& plan, bool is_on_device) {
  std::vector<std::vector<Buffer*>> born(plan.steps.size());
  std::vector<std::vector<Buffer*>> dying(plan.steps.size());
  for (Buffer& buffer : plan.buffers) {
    if (buffer.kind != Kind::kArena || buffer.first_step < 0) continue;
    if (buffer.is_on_device != is_on_device) continue;
    born[buffer.first_step].push_back(&buffer);
    dying[buffer.last_step].push_back(&buffer);
  }
  FreeList free;
  int64_t size = 0;
  for (size_t step = 0; step < plan.steps.size(); ++step) {
    for (Buffer* buffer : born[step]) {
      const std::optional<int64_t> gap = free.Take(RoomFor(*buffer));
      buffer->arena_offset = gap ? *gap : free.TakeTail(size);
      size = std::max(size, buffer->arena_offset + RoomFor(*buffer));
      ORTT_CHECK(size < INT64_MAX / 2, "the graph needs more memory than can exist");
    }
    for (const Buffer* buffer : dying[step]) free.Give(buffer->arena_offset, RoomFor(*buffer));
  }
  return size;
}

}  // namespace

void PlanMemory(Plan& plan, const std::vector<InPlaceOffer>& offers) {
  FindLifetimes(plan);
  if (IsEnabled("in-place")) TakeOffers(plan, offers);
  FindLifetimes(plan);
  const bool device_splits = plan.device && plan.device->SplitsBlocks() && !plan.replayer;
  for (Buffer& buffer : plan.buffers) {
    const bool is_large = (!buffer.is_on_device || device_splits) && buffer.bytes >= kLeastOwnBlock;
    if (buffer.kind == Kind::kArena && (is_large || buffer.is_supplied))
      buffer.kind = Kind::kOwnBlock;
  }
  plan.arena_bytes = LayOutArena(plan, /*is_on_device=*/false);
  if (plan.device) plan.device_arena_bytes = LayOutArena(plan, /*is_on_device=*/true);
  for (int index = 0; index < std::ssize(plan.buffers); ++index) {
    const Buffer& buffer = plan.buffers[index];
    if (buffer.first_step < 0) continue;
    if (buffer.kind != Kind::kInput && buffer.kind != Kind::kOwnBlock) continue;
    if (buffer.kind == Kind::kOwnBlock) plan.steps[buffer.first_step].allocates.push_back(index);
    if (buffer.last_step < std::ssize(plan.steps)) {
      plan.steps[buffer.last_step].releases.push_back(index);
    }
  }
}

}  // namespace ortt
