#include "training_ops/cpu/window_walk.h"

#include <algorithm>
#include <numeric>

namespace ortt::cpu {

WindowWalk::WindowWalk(KernelContext& context, Window window, Direction direction)
    : window_(std::move(window)),
      is_forward_(direction == Direction::kForward),
      target_step_(is_forward_ ? 1 : window_.strides.back()),
      source_step_(is_forward_ ? window_.strides.back() : 1),
      workers_(1, 0),
      line_taps_(context, Product(window_.kernel), context.threads()),
      run_taps_(context, Product(window_.kernel), context.threads()) {
  constexpr int64_t kLongestStretch = 1024;  // So that threads can share a single long line.
  for (size_t axis = 0; axis < window_.kernel.size(); ++axis) {
    const int64_t input = window_.input[axis], output = window_.output[axis];
    const int64_t stride = window_.strides[axis], gap = window_.dilations[axis];
    const int64_t common = std::gcd(stride, gap);
    axes_.push_back(is_forward_ ? Axis{output, input, 1, gap}
                                : Axis{input, output, stride / common, -gap / common});
    if (axis > 0) lines_ *= axes_[axis - 1].targets;
  }
  const int64_t length = axes_.back().targets;
  for (int64_t phase = 0; phase < std::min(target_step_, length); ++phase) {
    for (int64_t target = phase; target < length; target += target_step_) {
      const AxisTaps taps = TapsAlong(axes_.size() - 1, target);
      Stretch* const last = target > phase ? &stretches_.back() : nullptr;
      if (last && last->count < kLongestStretch && last->taps.count == taps.count &&
          last->taps.kernel == taps.kernel) {
        ++last->count;
      } else {
        stretches_.push_back({target, 1, taps});
      }
    }
  }
  workers_ = Workers(context.threads(), count(), CeilDiv(length, std::ssize(stretches_)),
                     window_.channels, Product(window_.kernel));
}

WindowWalk::AxisTaps WindowWalk::TapsAlong(size_t axis, int64_t target) const {
  const int64_t stride = window_.strides[axis], gap = window_.dilations[axis];
  const int64_t before = window_.pads_before[axis], sources = axes_[axis].sources;
  // The kernel positions k for which low <= k * gap <= high.
  const int64_t low =
      is_forward_ ? before - target * stride : target + before - (sources - 1) * stride;
  const int64_t high = is_forward_ ? low + sources - 1 : target + before;
  if (high < 0) return {};
  const int64_t last = std::min(window_.kernel[axis] - 1, high / gap);
  int64_t first = CeilDiv(std::max<int64_t>(low, 0), gap);
  while (!is_forward_ && first <= last && (high - first * gap) % stride != 0) ++first;
  if (first > last) return {};
  return {(last - first) / axes_[axis].kernel_step + 1, first,
          is_forward_ ? first * gap - low : (high - first * gap) / stride};
}

// Each of `taps`, combined with each tap along one more axis. `to` may be where `taps` are.
Taps WindowWalk::Extended(Taps taps, size_t axis, const AxisTaps& along, Tap* to) const {
  const Axis& steps = axes_[axis];
  for (int64_t index = std::ssize(taps); index-- > 0;) {
    const Tap first = {taps[index].kernel * window_.kernel[axis] + along.kernel,
                       taps[index].pixel * steps.sources + along.source};
    for (int64_t k = 0; k < along.count; ++k) {
      to[index * along.count + k] = {first.kernel + k * steps.kernel_step,
                                     first.pixel + k * steps.source_step};
    }
  }
  return {to, taps.size() * along.count};
}

WindowWalk::Line WindowWalk::LineAt(int64_t number, Tap* room) const {
  room[0] = {0, number / lines_};
  Taps taps(room, 1);
  int64_t inner = lines_;
  for (size_t axis = 0; axis + 1 < axes_.size(); ++axis) {
    inner /= axes_[axis].targets;
    taps = Extended(taps, axis, TapsAlong(axis, number / inner % axes_[axis].targets), room);
  }
  return {number, taps};
}

WindowRun WindowWalk::RunOf(const Line& line, const Stretch& stretch, Tap* room) const {
  return {Extended(line.taps, axes_.size() - 1, stretch.taps, room),
          line.number * axes_.back().targets + stretch.first, stretch.count, target_step_,
          source_step_};
}

}  // namespace ortt::cpu
