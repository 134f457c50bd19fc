// Kernels that select elements by value, so the size of their results is known only after they run.
#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "training_ops/cpu/copy.h"
#include "training_ops/cpu/kernels.h"

namespace ortt::cpu {
namespace {

Tensor Dense(std::span<const Tensor> inputs, size_t index) {
  ORTT_CHECK(index < inputs.size() && inputs[index], "input {} is absent", index);
  const Tensor x = inputs[index].OnHost();
  Tensor dense = Tensor::Empty(x.dtype(), x.shape());
  StridedCopy(x.layout(), dense.layout(), /*threads=*/1)(x.data(), dense.data());
  return dense;
}

Tensors NonZero(std::span<const Tensor> inputs, const RunOptions&) {
  const Tensor x = Dense(inputs, 0);
  Dims found;
  Visit(x.dtype(), [&]<typename T>(T zero) {
    for (int64_t i = 0, count = x.count(); i < count; ++i) {
      if (x.data<T>()[i] != zero) found.push_back(i);
    }
  });
  const Tensor result = Tensor::Empty(DType::kInt64, {x.layout().rank(), std::ssize(found)});
  auto* next = result.data<int64_t>();
  for (int64_t axis = 0; axis < x.layout().rank(); ++axis) {
    for (const int64_t i : found) *next++ = i / x.layout().strides[axis] % x.shape()[axis];
  }
  return {result};
}

// Compares slices along an axis lexicographically. NaNs are equal to each other, and sort last.
std::function<bool(int64_t, int64_t)> SliceOrder(const Tensor& x, const AroundAxis& around) {
  return Visit(x.dtype(), [&]<typename T>(T) -> std::function<bool(int64_t, int64_t)> {
    return [data = x.data<T>(), around](int64_t first, int64_t second) {
      for (int64_t line = 0; line < around.lines(); ++line) {
        const T a = data[around.LineStart(line) + first * around.inner];
        const T b = data[around.LineStart(line) + second * around.inner];
        if (a < b || b < a) return a < b;
        if (std::isnan(+a) != std::isnan(+b)) return std::isnan(+b);
      }
      return false;
    };
  });
}

Tensors Occurrences(const Tensor& x, int64_t axis, bool is_sorted) {
  const AroundAxis around(x.shape(), axis);
  Dims firsts, inverse(around.size), counts;  // Allocated first, so that a huge size fails early.
  std::map<int64_t, Dims, std::function<bool(int64_t, int64_t)>> equals(SliceOrder(x, around));
  for (int64_t slice = 0; slice < around.size; ++slice) equals[slice].push_back(slice);
  std::vector<Dims> groups;
  for (auto& [first, members] : equals) groups.push_back(std::move(members));
  if (!is_sorted) std::ranges::sort(groups);
  for (const Dims& members : groups) {
    for (const int64_t slice : members) inverse[slice] = std::ssize(firsts);
    firsts.push_back(members[0]);
    counts.push_back(std::ssize(members));
  }
  return {Tensor::Integers(firsts), Tensor::Integers(inverse), Tensor::Integers(counts)};
}

// The intersection of two boxes over their union.
float Overlap(const float* a, const float* b, bool is_centred) {
  float shared = 1;
  std::array<float, 2> areas = {1, 1};
  for (const int axis : {0, 1}) {
    const auto edges = [&](const float* box) -> std::pair<float, float> {
      if (!is_centred) return std::minmax(box[axis], box[axis + 2]);
      return {box[axis] - box[axis + 2] / 2, box[axis] + box[axis + 2] / 2};
    };
    const auto [a_low, a_high] = edges(a);
    const auto [b_low, b_high] = edges(b);
    shared *= std::max(std::min(a_high, b_high) - std::max(a_low, b_low), 0.F);
    areas[0] *= a_high - a_low;
    areas[1] *= b_high - b_low;
  }
  return shared > 0 ? shared / (areas[0] + areas[1] - shared) : 0;
}

Tensors NonMaxSuppression(std::span<const Tensor> inputs, bool is_centred) {
  const Tensor boxes = Dense(inputs, 0);
  const Tensor scores = Dense(inputs, 1);
  const Dims& shape = scores.shape();
  ORTT_CHECK(boxes.dtype() == DType::kFloat32 && scores.dtype() == DType::kFloat32 &&
                 shape.size() == 3 && (boxes.shape() == Dims{shape[0], shape[2], 4}),
             "it takes float32 boxes [batch, boxes, 4] and scores [batch, classes, boxes]");
  const auto number = [&](size_t index, double fallback) {
    return index < inputs.size() && inputs[index] ? inputs[index].ToScalar() : fallback;
  };
  const double most = number(2, 0);
  const double most_overlap = number(3, 0);
  const double least_score = number(4, -INFINITY);
  Dims selected;
  for (int64_t list = 0; shape[2] > 0 && list < shape[0] * shape[1]; ++list) {
    const float* score = scores.data<float>() + list * shape[2];
    const float* box = boxes.data<float>() + list / shape[1] * shape[2] * 4;
    Dims candidates = Iota(shape[2]);
    std::erase_if(candidates, [&](int64_t i) { return !(score[i] > least_score); });
    std::ranges::stable_sort(candidates, [&](int64_t a, int64_t b) { return score[a] > score[b]; });
    Dims kept;
    for (const int64_t i : candidates) {
      if (static_cast<double>(kept.size()) >= most) break;
      const bool is_covered = std::ranges::any_of(kept, [&](int64_t other) {
        return Overlap(box + 4 * i, box + 4 * other, is_centred) > most_overlap;
      });
      if (is_covered) continue;
      kept.push_back(i);
      selected.insert(selected.end(), {list / shape[1], list % shape[1], i});
    }
  }
  const Layout triples = Layout::RowMajor(DType::kInt64, {std::ssize(selected) / 3, 3});
  return {Tensor::Integers(selected).Viewed({triples})};
}

}  // namespace

void AddSelectionKernels(KernelTable& table) {
  using Inputs = std::span<const Tensor>;
  table["NonZero"].dynamic = [](const Node&) { return NonZero; };
  table["ortt::Occurrences"].dynamic = [](const Node& node) {
    return [a = node.attributes](Inputs inputs, const RunOptions&) {
      return Occurrences(Dense(inputs, 0), a.Int("axis", 0), a.Flag("sorted", true));
    };
  };
  table["NonMaxSuppression"].dynamic = [](const Node& node) {
    return [is_centred = node.attributes.Flag("center_point_box")](
               Inputs inputs, const RunOptions&) { return NonMaxSuppression(inputs, is_centred); };
  };
}

}  // namespace ortt::cpu
