#include "training_ops/gpu/walk.h"

#include "training_ops/common/loops.h"

namespace ortt::gpu {

Walk::Walk(Launch& launch, const std::string& index, const Dims& shape, const Dims& axes,
           const std::vector<Dims>& strides) {
  const Loops loops(shape, axes, strides);
  count = Product(loops.shape);
  const Dims dense = Layout::RowMajor(DType::kBool, loops.shape).strides;
  bool needs_coordinates = false;
  for (const Dims& own : loops.strides) {
    if (!own.empty() && own == dense) {
      offsets.push_back(index);
      steps.emplace_back("1");
      continue;
    }
    std::string sum;
    steps.emplace_back("0");
    for (size_t axis = 0; axis < own.size(); ++axis) {
      if (own[axis] == 0) continue;
      const std::string stride = Format("{}{}_stride{}", index, axis, offsets.size());
      launch.Size(stride, own[axis]);
      if (axis + 1 == own.size()) steps.back() = stride;
      sum += Format("{}{}{} * {}", sum.empty() ? "" : " + ", index, axis, stride);
    }
    needs_coordinates |= !sum.empty();
    offsets.push_back(sum.empty() ? "0" : sum);
  }
  if (!needs_coordinates) return;
  code = Format("I {0}0 = {0};\n", index);
  for (size_t axis = loops.shape.size(); axis-- > 1;) {
    launch.Divisor(Format("{}{}_size", index, axis), loops.shape[axis]);
    code += Format(
        "const I {0}{1} = REMAINDER({0}0, {0}{1}_size);\n{0}0 = DIVIDE({0}0, {0}{1}_size);\n",
        index, axis);
  }
}

}  // namespace ortt::gpu
