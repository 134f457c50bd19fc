// A record of where a run's time went.
#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace ortt {

struct StepLabel {
  std::string op;
  std::string description;
};

// For one thread's runs.
class Profile {
 public:
  struct Event {
    StepLabel label;
    double seconds = 0;
    double start = 0;  // On the steady clock.
  };

  // Runs `work`, and records its time if there is a profile.
  template <typename Work>
  static void Time(Profile* profile, const StepLabel& label, Work&& work) {
    if (!profile) return work();
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    profile->events_.push_back(
        {label, elapsed.count(), std::chrono::duration<double>(start.time_since_epoch()).count()});
  }

  const std::vector<Event>& events() const { return events_; }

 private:
  std::vector<Event> events_;
};

}  // namespace ortt
