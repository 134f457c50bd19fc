#include "core/runtime/draft_plan.h"

#include <algorithm>

namespace ortt {

std::vector<Placed> Splice(const DraftPlan& block, std::span<const Placed> inputs,
                           std::span<const std::string> names, DraftPlan& into) {
  std::vector<Buffer>& buffers = into.plan.buffers;
  std::vector<Step>& steps = into.plan.steps;
  const int buffer_shift = static_cast<int>(std::ssize(buffers) - std::ssize(inputs));
  const int step_shift = static_cast<int>(steps.size());
  const auto relocated = [&](Place place) -> Place {
    if (place.buffer < 0) return place;
    if (place.buffer >= std::ssize(inputs)) return {place.buffer + buffer_shift, place.offset};
    const Place& start = inputs[place.buffer].place;
    return {start.buffer, start.offset + place.offset};
  };

  buffers.insert(buffers.end(), block.plan.buffers.begin() + std::ssize(inputs),
                 block.plan.buffers.end());
  for (Step step : block.plan.steps) {
    std::ranges::transform(step.inputs, step.inputs.begin(), relocated);
    std::ranges::transform(step.outputs, step.outputs.begin(), relocated);
    step.scratch = relocated(step.scratch);
    step.label.description = WithNodeName(std::move(step.label.description), names);
    steps.push_back(std::move(step));
  }
  // The block's in-place offers assumed that its inputs are whole, distinct buffers, so recheck.
  for (const auto& [step, output, input] : block.offers) {
    const Place reused = relocated({input});
    const auto readers =
        std::ranges::count(steps[step + step_shift].inputs, reused.buffer, &Place::buffer);
    if (readers == 1 && reused.offset == 0)
      into.offers.push_back({step + step_shift, output + buffer_shift, reused.buffer});
  }
  std::vector<Placed> outputs = block.outputs;
  for (Placed& output : outputs) output.place = relocated(output.place);
  return outputs;
}

}  // namespace ortt
