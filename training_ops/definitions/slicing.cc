#include "training_ops/definitions/slicing.h"

#include <algorithm>

namespace ortt {

View SliceOf(const Layout& layout, const Call& call, size_t first) {
  const Dims starts = call[first].integers();
  const Dims ends = call[first + 1].integers();
  const Dims axes = call[first + 2] ? call[first + 2].integers() : Iota(std::ssize(starts));
  const Dims steps = call[first + 3] ? call[first + 3].integers() : Dims(starts.size(), 1);
  ORTT_CHECK(
      ends.size() == starts.size() && axes.size() == starts.size() && steps.size() == starts.size(),
      "starts, ends, axes and steps must have one length");
  View view{layout};
  for (size_t i = 0; i < starts.size(); ++i) {
    const int64_t axis = NormalizeAxis(axes[i], layout.rank());
    const int64_t size = view.layout.shape[axis];
    ORTT_CHECK(steps[i] != 0, "a step must not be 0");
    if (size == 0) continue;
    const int64_t step = std::clamp(steps[i], -size, size);
    const int64_t last = step > 0 ? size : size - 1;
    const auto place = [&](int64_t index, int64_t lowest) {
      return std::clamp(index < 0 ? index + size : index, lowest, last);
    };
    const int64_t start = place(starts[i], 0);
    const int64_t end = place(ends[i], step > 0 ? 0 : -1);
    const int64_t span = std::max<int64_t>(step > 0 ? end - start : start - end, 0);
    view.offset += start * view.layout.strides[axis];
    view.layout.shape[axis] = CeilDiv(span, std::abs(step));
    view.layout.strides[axis] *= step;
  }
  return view;
}

}  // namespace ortt
