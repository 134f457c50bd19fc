#include "core/runtime/schedule.h"

#include <algorithm>
#include <set>

#include "core/base/switches.h"

namespace ortt {
namespace {

// A step runs at most this many steps early, which bounds how much longer its results live.
constexpr size_t kLookAhead = 8;
// A check moves to the front if that takes no more than this many other steps with it.
constexpr size_t kMostMovedSteps = 32;
constexpr int64_t kMostEarlyBytes = 1 << 16;

// The indices of steps that run as one.
using Batch = std::vector<int>;

class Scheduler {
 public:
  explicit Scheduler(const Plan& plan) : plan_(plan), sources_(plan.steps.size()) {
    std::vector<int> writers(plan.buffers.size(), -1);
    for (int index = 0; index < std::ssize(plan.steps); ++index) {
      for (const Place& place : plan.steps[index].inputs) {
        if (place.buffer >= 0 && writers[place.buffer] >= 0)
          sources_[index].push_back(writers[place.buffer]);
      }
      for (const Place& place : plan.steps[index].outputs) writers[place.buffer] = index;
    }
  }

  // The host waits for the last check once it has queued all the steps. So the earlier the checks
  // run, the more work the device still has when that wait ends.
  Dims ChecksFirst() const {
    std::vector<bool> is_early(plan_.steps.size());
    for (int index = 0; index < std::ssize(plan_.steps); ++index) {
      const Step& step = plan_.steps[index];
      // Once the host has read a result, it is too late to spare it a wait.
      if (step.site == Step::Site::kDownload) break;
      // A large upload stays where it is needed, unless a recording must come after it.
      const bool is_prelude = step.site == Step::Site::kHost &&
                              (plan_.replayer || plan_.BytesWritten(step) <= kMostEarlyBytes);
      if (!is_prelude && !plan_.Checks(step)) continue;
      for (const int source : Cone(index, is_early)) is_early[source] = true;
    }
    Dims order = Iota(std::ssize(plan_.steps));
    std::ranges::stable_partition(order, [&](int64_t index) { return is_early[index]; });
    std::ranges::stable_partition(order, [&](int64_t index) {
      return is_early[index] && plan_.steps[index].site == Step::Site::kHost;
    });
    return order;
  }

  // A joinable step waits until something needs its result. All the waiting steps then run
  // together, with those among the next few whose inputs are ready.
  std::vector<Batch> Batches(const Dims& order, const std::vector<bool>& is_joinable) const {
    enum class State : uint8_t { kAhead, kWaiting, kDone };
    std::vector<State> states(order.size(), State::kAhead);
    const auto is_ready = [&](int64_t step) {
      return std::ranges::all_of(sources_[step],
                                 [&](int source) { return states[source] == State::kDone; });
    };
    std::vector<Batch> batches;
    Batch waiting;
    const auto run = [&](Batch batch) {
      for (const int step : batch) states[step] = State::kDone;
      if (!batch.empty()) batches.push_back(std::move(batch));
    };
    for (size_t at = 0; at < order.size(); ++at) {
      const int step = static_cast<int>(order[at]);
      if (states[step] == State::kDone) continue;
      const auto checks = [&](int other) { return plan_.Checks(plan_.steps[other]); };
      if (!is_ready(step) || (!is_joinable[step] && std::ranges::any_of(waiting, checks))) {
        for (size_t next = at; next < std::min(at + kLookAhead, order.size()); ++next) {
          const int64_t other = order[next];
          if (is_joinable[other] && states[other] == State::kAhead && is_ready(other))
            waiting.push_back(static_cast<int>(other));
        }
        run(std::exchange(waiting, {}));
      }
      if (is_joinable[step]) {
        states[step] = State::kWaiting;
        waiting.push_back(step);
      } else {
        run({step});
      }
    }
    run(std::move(waiting));
    return batches;
  }

 private:
  // The step and those that it depends on, beyond the `known` ones. Nothing if they are too many.
  std::set<int> Cone(int step, const std::vector<bool>& known) const {
    std::set<int> cone;
    for (std::vector<int> pending = {step}; !pending.empty();) {
      const int index = pending.back();
      pending.pop_back();
      if (known[index] || !cone.insert(index).second) continue;
      if (cone.size() > kMostMovedSteps) return {};
      pending.insert(pending.end(), sources_[index].begin(), sources_[index].end());
    }
    return cone;
  }

  const Plan& plan_;
  std::vector<std::vector<int>> sources_;  // For each step, the steps that write its inputs.
};

// Each member's scratch memory is one more output of the joint step. The member that writes the
// most gives the label.
Step Joined(Plan& plan, const Batch& batch, const Device& device) {
  struct Start {
    size_t input, output, scratch;
  };
  Step joint = {.site = Step::Site::kDevice};
  std::vector<Kernel> kernels;
  std::vector<Start> starts;
  int64_t most_bytes = -1;
  for (const int index : batch) {
    Step& step = plan.steps[index];
    kernels.push_back(std::move(step.kernel));
    starts.push_back(
        {joint.inputs.size(), joint.outputs.size(), joint.outputs.size() + step.outputs.size()});
    joint.inputs.insert(joint.inputs.end(), step.inputs.begin(), step.inputs.end());
    joint.outputs.insert(joint.outputs.end(), step.outputs.begin(), step.outputs.end());
    joint.outputs.push_back(step.scratch);
    if (const int64_t bytes = plan.BytesWritten(step); bytes > most_bytes) {
      most_bytes = bytes;
      joint.label = step.label;
    }
  }
  joint.label.description += Format(", in a batch of {}", batch.size());
  joint.kernel = [starts, kernel = device.Join(kernels)](const KernelArgs& args) {
    std::vector<KernelArgs> each;
    each.reserve(starts.size());
    for (const auto& [input, output, scratch] : starts) {
      each.push_back({args.inputs + input, args.outputs + output,
                      static_cast<std::byte*>(args.outputs[scratch])});
    }
    kernel(each);
  };
  return joint;
}

// A recording can hold only the device's own work, on memory that is known beforehand.
void FindReplayedSteps(Plan& plan) {
  const auto is_queued = [](const Step& step) { return step.site == Step::Site::kDevice; };
  const auto first = std::ranges::find_if(plan.steps, is_queued);
  if (!std::all_of(first, plan.steps.end(), is_queued) ||
      std::ranges::any_of(plan.buffers, &Buffer::is_supplied))
    plan.replayer = nullptr;
  plan.first_replayed_step = first - plan.steps.begin();
}

}  // namespace

void ScheduleForDevice(Plan& plan, std::vector<InPlaceOffer>& offers, const Device& device) {
  const bool joins = IsEnabled("join-launches");
  std::vector<bool> is_joinable;
  for (const Step& step : plan.steps)
    is_joinable.push_back(joins && step.site == Step::Site::kDevice && device.CanJoin(step.kernel));
  plan.replayer = plan.device->MakeReplayer();
  const Scheduler scheduler(plan);
  std::vector<Step> steps;
  std::vector<int> moved_to(plan.steps.size());
  for (const Batch& batch : scheduler.Batches(scheduler.ChecksFirst(), is_joinable)) {
    for (const int index : batch) moved_to[index] = static_cast<int>(steps.size());
    steps.push_back(batch.size() == 1 ? std::move(plan.steps[batch[0]])
                                      : Joined(plan, batch, device));
  }
  plan.steps = std::move(steps);
  for (InPlaceOffer& offer : offers) offer.step = moved_to[offer.step];
  FindReplayedSteps(plan);
  // The members of a step run at the same time, so none may write over what another reads.
  std::erase_if(offers, [&](const InPlaceOffer& offer) {
    return std::ranges::count(plan.steps[offer.step].inputs, offer.input_buffer, &Place::buffer) >
           1;
  });
}

}  // namespace ortt
