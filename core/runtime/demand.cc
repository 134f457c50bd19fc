#include "core/runtime/demand.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "core/base/switches.h"

namespace ortt {
namespace {

// If no result is this large, the search costs more than it can save.
constexpr int64_t kLeastResultBytes = 1 << 15;
// The steps that move to the front skip nothing, and their results live longer. So together they
// may write only an eighth of the bytes that the plan writes.
constexpr int64_t kMovedShare = 8;

// Whether any step can ask for less than a whole tensor, and another can then save enough work.
bool MaySkip(const Plan& plan) {
  const auto asks_for_part = [&](const Step& step) {
    if (!step.reading->consulted.empty()) return true;
    for (size_t index = 0; index < step.inputs.size(); ++index) {
      if (step.inputs[index].buffer < 0) continue;
      const Buffer& buffer = plan.buffers[step.inputs[index].buffer];
      if (buffer.kind != Buffer::Kind::kInput && step.reading->inputs[index].count() < buffer.bytes)
        return true;
    }
    return false;
  };
  const auto is_worth_skipping = [&](const Step& step) {
    return step.reading->rule && plan.BytesWritten(step) >= kLeastResultBytes;
  };
  return std::ranges::any_of(plan.steps, is_worth_skipping) &&
         std::ranges::any_of(plan.steps, asks_for_part);
}

// Chooses the steps that run before the search.
class EarlySteps {
 public:
  explicit EarlySteps(const Plan& plan)
      : plan_(plan), writers_(plan.buffers.size(), -1), is_early_(plan.steps.size()) {
    for (int index = 0; index < std::ssize(plan.steps); ++index) {
      for (const Place& place : plan.steps[index].outputs) writers_[place.buffer] = index;
      budget_ += plan.BytesWritten(plan.steps[index]) / kMovedShare;
    }
  }

  std::vector<bool> Choose() && {
    for (int index = 0; index < std::ssize(plan_.steps); ++index) {
      const Step& step = plan_.steps[index];
      // A check moves too, so that it still fails before the steps that it protects.
      if (step.reading->is_check) TryAdd(index);
      for (const int input : step.reading->consulted) TryAdd(writers_[step.inputs[input].buffer]);
    }
    return std::move(is_early_);
  }

 private:
  // Adds the step and all that it depends on, unless they exceed the budget.
  void TryAdd(int step) {
    std::set<int> added;
    int64_t left = budget_;
    for (std::vector<int> pending = {step}; !pending.empty();) {
      const int index = pending.back();
      pending.pop_back();
      if (index < 0 || is_early_[index] || !added.insert(index).second) continue;
      left -= plan_.BytesWritten(plan_.steps[index]);
      if (left < 0) return;
      for (const Place& place : plan_.steps[index].inputs) {
        if (place.buffer >= 0) pending.push_back(writers_[place.buffer]);
      }
    }
    for (const int index : added) is_early_[index] = true;
    budget_ = left;
  }

  const Plan& plan_;
  std::vector<int> writers_;  // For each buffer, the step that writes it, or -1.
  std::vector<bool> is_early_;
  int64_t budget_ = 0;
};

// A partial output is computed only where the plan's steps read it. If no step reads it, or another
// result of the same step, its needed rows are unknown, and so it is computed whole.
void CompleteUnreadOutputs(Plan& plan) {
  std::vector<bool> is_used(plan.buffers.size());
  for (const Step& step : plan.steps) {
    for (const Place& place : step.inputs) {
      if (place.buffer >= 0) is_used[place.buffer] = true;
    }
  }
  for (const Step& step : plan.steps) {
    if (std::ranges::none_of(step.outputs, [&](auto& place) { return is_used[place.buffer]; }))
      continue;
    for (const Place& place : step.outputs) is_used[place.buffer] = true;
  }
  for (Plan::Output& output : plan.outputs)
    output.is_partial = output.is_partial && is_used[output.place.buffer];
}

}  // namespace

void PlanDemand(Plan& plan, std::vector<InPlaceOffer>& offers) {
  if (plan.device || !MaySkip(plan) || !IsEnabled("skip-unneeded-rows")) return;
  CompleteUnreadOutputs(plan);
  const std::vector<bool> is_early = EarlySteps(plan).Choose();
  std::vector<bool> is_late(plan.buffers.size());
  Dims order = Iota(std::ssize(plan.steps));
  std::ranges::stable_partition(order, [&](int64_t index) { return is_early[index]; });
  std::vector<Step> steps;
  for (const int64_t index : order) {
    Step& step = steps.emplace_back(std::move(plan.steps[index]));
    for (const Place& place : step.outputs) is_late[place.buffer] = !is_early[index];
    for (const int input : step.reading->consulted) {
      if (!is_late[step.inputs[input].buffer]) step.known_inputs.push_back(input);
    }
  }
  plan.steps = std::move(steps);
  plan.first_skipping_step = std::ranges::count(is_early, true);
  const Dims moved_to = InversePermutation(order);
  for (InPlaceOffer& offer : offers) offer.step = static_cast<int>(moved_to[offer.step]);
}

std::vector<std::optional<Region>> FindNeededItems(
    const Plan& plan, const std::function<void*(const Place&)>& address) {
  std::vector<Region> needed(plan.buffers.size());
  for (const auto& [place, layout, is_partial] : plan.outputs) {
    if (layout && !is_partial) needed[place.buffer] = {0, plan.buffers[place.buffer].bytes};
  }
  // Whether asking for less of this tensor could save any work.
  const auto may_shrink = [&](const Place& place) {
    if (place.buffer < 0) return false;
    const Buffer& buffer = plan.buffers[place.buffer];
    return buffer.kind != Buffer::Kind::kInput && !buffer.constant &&
           !needed[place.buffer].Covers(0, buffer.bytes);
  };
  std::vector<std::optional<Region>> items(plan.steps.size());
  std::vector<Region> of_outputs;
  std::vector<void*> known;
  for (int64_t index = std::ssize(plan.steps); index-- > plan.first_skipping_step;) {
    const Step& step = plan.steps[index];
    bool is_whole = true;
    of_outputs.clear();
    for (const Place& place : step.outputs) {
      // The buffer holds another tensor before this step, if the step works in place.
      of_outputs.push_back(std::exchange(needed[place.buffer], {}));
      is_whole = is_whole && of_outputs.back().Covers(0, plan.buffers[place.buffer].bytes);
    }
    std::optional<Demand> demand;
    // Even for whole outputs, a rule that consults a mask or indices may ask for less.
    const bool consults =
        !step.known_inputs.empty() && std::ranges::any_of(step.inputs, may_shrink);
    if ((!is_whole || consults) && step.reading->rule) {
      known.assign(step.inputs.size(), nullptr);
      for (const int input : step.known_inputs) known[input] = address(step.inputs[input]);
      demand = step.reading->rule({.inputs = known.data()}, of_outputs);
      items[index] = std::move(demand->items);
    }
    for (size_t input = 0; input < step.inputs.size(); ++input) {
      const auto [buffer, offset] = step.inputs[input];
      if (buffer < 0 || needed[buffer].Covers(0, plan.buffers[buffer].bytes)) continue;
      const bool is_part = demand && input < demand->inputs.size() && demand->inputs[input];
      const Region& read = is_part ? *demand->inputs[input] : step.reading->inputs[input];
      needed[buffer] = needed[buffer] | read.Shifted(offset);
    }
  }
  return items;
}

}  // namespace ortt
