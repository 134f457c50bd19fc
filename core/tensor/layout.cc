#include "core/tensor/layout.h"

#include <algorithm>
#include <cstdlib>

namespace ortt {

Layout Layout::RowMajor(DType dtype, const Dims& shape) {
  return Dense(dtype, shape, Iota(std::ssize(shape)));
}

Layout Layout::Dense(DType dtype, const Dims& shape, DimsView order) {
  Product(shape);  // Rejects a shape whose strides would overflow.
  Dims strides(shape.size());
  int64_t stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    strides[order[i]] = stride;
    stride *= std::max<int64_t>(shape[order[i]], 1);
  }
  return {dtype, shape, std::move(strides)};
}

Layout::Range Layout::Span() const {
  if (count() == 0) return {};
  int64_t lowest = 0;
  int64_t highest = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    (strides[axis] < 0 ? lowest : highest) += (shape[axis] - 1) * strides[axis];
  }
  return {lowest * SizeOf(dtype), (highest - lowest + 1) * SizeOf(dtype)};
}

Dims Layout::Order() const {
  // The stride of an axis of size 1 means nothing, so such axes keep their places.
  Dims places;
  for (int64_t axis = 0; axis < rank(); ++axis) {
    if (shape[axis] != 1) places.push_back(axis);
  }
  Dims sorted = places;
  std::ranges::stable_sort(
      sorted, [&](int64_t a, int64_t b) { return std::abs(strides[a]) > std::abs(strides[b]); });
  Dims order = Iota(rank());
  for (size_t i = 0; i < places.size(); ++i) order[places[i]] = sorted[i];
  return order;
}

bool Layout::IsDense(DimsView order) const {
  if (count() == 0) return true;
  int64_t expected = 1;
  for (size_t i = order.size(); i-- > 0;) {
    if (shape[order[i]] != 1 && strides[order[i]] != expected) return false;
    expected *= shape[order[i]];
  }
  return true;
}

Dims Layout::BroadcastStrides(DimsView target) const {
  Dims result(target.size(), 0);
  const size_t lead = target.size() - shape.size();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1) result[lead + axis] = strides[axis];
  }
  return result;
}

std::optional<Layout> Layout::Reshaped(const Dims& target) const {
  Layout result = RowMajor(dtype, target);
  if (count() <= 1) return result;
  // From the innermost axis out, each target axis is split off a run of evenly spaced elements.
  int64_t source = rank();
  int64_t run = 1;
  int64_t stride = 1;
  for (size_t axis = target.size(); axis-- > 0;) {
    while (run % target[axis] != 0) {
      --source;
      if (shape[source] == 1) continue;
      if (run == 1) stride = strides[source];
      if (strides[source] != stride * run) return std::nullopt;
      run *= shape[source];
    }
    result.strides[axis] = stride;
    stride *= target[axis];
    run /= target[axis];
  }
  return result;
}

Dims ChannelsLast(int64_t rank) {
  Dims order = Iota(rank);
  if (rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

std::string ToString(DType dtype, DimsView shape) {
  return std::string(Name(dtype)) + ToString(shape);
}

}  // namespace ortt
