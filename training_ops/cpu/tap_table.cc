#include "training_ops/cpu/tap_table.h"

#include <algorithm>
#include <numeric>

namespace ortt::cpu {

TapTable TapTable::Forward(const Window& window) {
  TapTable table;
  table.sources_ = Product(window.input);
  const int64_t pixels = Product(window.output);
  ORTT_CHECK(std::max({table.sources_, pixels, Product(window.kernel)}) <= INT32_MAX,
             "the image is too large");
  const Dims pitch = Layout::RowMajor(DType::kUnknown, window.output).strides;
  std::vector<Tap> partial, extended;
  for (int64_t pixel = 0; pixel < pixels; ++pixel) {
    partial = {{0, 0}};
    for (size_t axis = 0; axis < pitch.size(); ++axis) {
      const int64_t origin = pixel / pitch[axis] % window.output[axis] * window.strides[axis] -
                             window.pads_before[axis];
      extended.clear();
      for (const Tap tap : partial) {
        const int64_t gap = window.dilations[axis];
        for (int64_t k = origin < 0 ? CeilDiv(-origin, gap) : 0; k < window.kernel[axis]; ++k) {
          const int64_t at = origin + k * gap;
          if (at >= window.input[axis]) break;
          extended.push_back({static_cast<int32_t>(tap.kernel * window.kernel[axis] + k),
                              static_cast<int32_t>(tap.pixel * window.input[axis] + at)});
        }
      }
      partial.swap(extended);
    }
    table.taps_.insert(table.taps_.end(), partial.begin(), partial.end());
    table.starts_.push_back(std::ssize(table.taps_));
  }
  return table;
}

TapTable TapTable::Backward(const Window& window) {
  const TapTable forward = Forward(window);
  TapTable table;
  table.sources_ = forward.targets();
  table.starts_.assign(forward.sources() + 1, 0);
  for (const Tap tap : forward.taps_) ++table.starts_[tap.pixel + 1];
  std::partial_sum(table.starts_.begin(), table.starts_.end(), table.starts_.begin());
  table.taps_.resize(forward.taps_.size());
  std::vector<int64_t> next = table.starts_;
  for (int32_t pixel = 0; pixel < forward.targets(); ++pixel) {
    for (const Tap tap : forward[pixel]) table.taps_[next[tap.pixel]++] = {tap.kernel, pixel};
  }
  return table;
}

}  // namespace ortt::cpu
