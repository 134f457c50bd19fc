#include "api/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/base/error.h"

namespace ortt {

v1::Schedule Checked(const v1::Schedule& schedule) {
  const auto [learning_rate, warmup_steps, decay, total_steps] = schedule;
  ORTT_CHECK(std::isfinite(learning_rate) && learning_rate >= 0,
             "the learning rate must be 0 or more, not {}", learning_rate);
  ORTT_CHECK(warmup_steps >= 0, "the warm-up cannot take {} steps", warmup_steps);
  ORTT_CHECK(decay == v1::Decay::kNone || total_steps >= std::max<int64_t>(warmup_steps, 1),
             "a decay needs a total of at least {} steps, not {}",
             std::max<int64_t>(warmup_steps, 1), total_steps);
  return schedule;
}

double RateAt(const v1::Schedule& schedule, int64_t step) {
  const auto [learning_rate, warmup_steps, decay, total_steps] = schedule;
  const auto share = [](int64_t part, int64_t whole) {
    return static_cast<double>(part) / static_cast<double>(whole);
  };
  if (step < warmup_steps) return learning_rate * share(step, warmup_steps);
  if (decay == v1::Decay::kNone) return learning_rate;
  if (step >= total_steps) return 0;
  const double done = share(step - warmup_steps, total_steps - warmup_steps);
  return learning_rate *
         (decay == v1::Decay::kLinear ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2);
}

}  // namespace ortt
