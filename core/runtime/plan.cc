#include "core/runtime/plan.h"

#include <algorithm>

namespace ortt {

bool Plan::Checks(const Step& step) const {
  return verdicts >= 0 && std::ranges::count(step.inputs, verdicts, &Place::buffer) > 0;
}

int64_t Plan::BytesWritten(const Step& step) const {
  int64_t bytes = 0;
  for (const Place& place : step.outputs) bytes += buffers[place.buffer].bytes;
  return bytes;
}

Tensors Plan::PreviewOutputs() const {
  Tensors results;
  for (const auto& [place, layout, is_partial] : outputs) {
    Tensor& result = results.emplace_back();
    if (!layout) continue;
    const Tensor& constant = buffers[place.buffer].constant;
    result = constant
                 ? constant.Viewed({*layout, place.offset / SizeOf(layout->dtype)})
                 : Tensor(layout, nullptr, buffers[place.buffer].is_on_device ? device : nullptr);
  }
  return results;
}

int64_t Plan::PeakBytes(const std::vector<bool>& is_freed) const {
  int64_t held = arena_bytes + device_arena_bytes;
  int64_t peak = held;
  for (const Step& step : steps) {
    for (const int buffer : step.allocates) held += buffers[buffer].bytes;
    peak = std::max(peak, held);
    for (const int buffer : step.releases) {
      if (buffers[buffer].kind != Buffer::Kind::kInput || is_freed[buffer])
        held -= buffers[buffer].bytes;
    }
  }
  return peak;
}

int64_t Plan::OutputBytes() const {
  int64_t bytes = 0;
  for (const Step& step : steps) {
    for (const int buffer : step.allocates) {
      if (buffers[buffer].last_step == std::ssize(steps)) bytes += buffers[buffer].bytes;
    }
  }
  return bytes;
}

}  // namespace ortt
