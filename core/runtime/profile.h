// A record of where a run's time went.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace ortt {

struct StepLabel {
  std::string op;
  std::string description;
};

// Not thread-safe: a profile records the runs of one thread.
class Profile {
 public:
  struct Event {
    StepLabel label;
    double seconds = 0;
    double start = 0;  // On the steady clock.
  };

  // A hook for an external profiler, called before each step. Its result lives until the step ends.
  using Annotate = std::function<std::shared_ptr<void>(const StepLabel&)>;

  explicit Profile(Annotate annotate = nullptr, bool is_timed = true)
      : annotate_(std::move(annotate)), is_timed_(is_timed) {}

  // Runs `work`, and records it if there is a profile.
  template <typename MakeLabel, typename Work>
  static void Time(Profile* profile, MakeLabel&& make_label, Work&& work) {
    if (!profile) return work();
    const StepLabel label = make_label();
    const std::shared_ptr<void> range = profile->annotate_ ? profile->annotate_(label) : nullptr;
    const auto start = std::chrono::steady_clock::now();
    work();
    if (!profile->is_timed_) return;
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    profile->events_.push_back(
        {label, elapsed.count(), std::chrono::duration<double>(start.time_since_epoch()).count()});
  }

  // Appends to the description of the latest event.
  void AddToLast(const std::string& remark) {
    if (is_timed_) events_.back().label.description += remark;
  }

  // If true, a device must finish each step before the next begins.
  bool is_timed() const { return is_timed_; }
  const std::vector<Event>& events() const { return events_; }

 private:
  Annotate annotate_;
  bool is_timed_;
  std::vector<Event> events_;
};

}  // namespace ortt
