// Visits the windows over a batch of images, so that kernels do no index arithmetic for strides,
// dilation or padding. Neighbouring windows that the padding cuts alike are visited together.
#pragma once

#include <vector>

#include "training_ops/cpu/kernels.h"
#include "training_ops/definitions/window.h"
#include "training_ops/simd/channels.h"

namespace ortt::cpu {

class WindowWalk {
 public:
  // Forward, the targets are output pixels and the taps are the input pixels that they read.
  // Backward, the targets are input pixels and the taps are the output pixels that read them.
  enum class Direction { kForward, kBackward };

  WindowWalk(KernelContext& context, Window window, Direction direction);

  // The runs are numbered through the batch, and each image has as many.
  int64_t count() const { return window_.batch * lines_ * std::ssize(stretches_); }

  // Calls `visit(run)` for these runs, on the calling worker.
  template <typename Visitor>
  void Visit(const KernelArgs& args, int worker, int64_t begin, int64_t end, Visitor visit) const {
    Line line;
    int64_t number = begin / std::ssize(stretches_), next = begin % std::ssize(stretches_);
    for (int64_t index = begin; index < end; ++index) {
      if (index == begin || next == 0) line = LineAt(number++, line_taps_(args, worker));
      visit(RunOf(line, stretches_[next], run_taps_(args, worker)));
      if (++next == std::ssize(stretches_)) next = 0;
    }
  }

  // The same for all the runs, in parallel.
  template <typename Visitor>
  void operator()(const KernelArgs& args, Visitor visit) const {
    workers_.Split(
        [&](int worker, int64_t begin, int64_t end) { Visit(args, worker, begin, end, visit); });
  }

 private:
  // The taps of one target along one axis. They are evenly spaced.
  struct AxisTaps {
    int64_t count = 0, kernel = 0, source = 0;  // The last two are the first tap's.
  };
  struct Axis {
    int64_t targets, sources, kernel_step, source_step;
  };
  // Evenly spaced targets along the last axis, whose taps differ only by a shift.
  struct Stretch {
    int64_t first, count;
    AxisTaps taps;
  };
  // The targets that differ only along the last axis, with their taps along the other axes.
  struct Line {
    int64_t number = 0;
    Taps taps;
  };

  AxisTaps TapsAlong(size_t axis, int64_t target) const;
  Taps Extended(Taps taps, size_t axis, const AxisTaps& along, Tap* to) const;
  Line LineAt(int64_t number, Tap* room) const;
  WindowRun RunOf(const Line& line, const Stretch& stretch, Tap* room) const;

  Window window_;
  bool is_forward_;
  std::vector<Axis> axes_;
  int64_t lines_ = 1;                  // In each image.
  int64_t target_step_, source_step_;  // Within a stretch.
  std::vector<Stretch> stretches_;
  Workers workers_;
  ScratchArray<Tap> line_taps_, run_taps_;
};

}  // namespace ortt::cpu
