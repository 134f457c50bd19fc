#include "training_ops/gpu/operand.h"

#include "training_ops/gpu/dialect.h"

namespace ortt::gpu {

Operand Operand::Scratch(KernelContext& context, DType dtype, int64_t count) {
  const Layout layout = Layout::RowMajor(dtype, {count});
  return {Kind::kScratch, 0, layout, context.Scratch(std::max<int64_t>(layout.bytes(), 1))};
}

Operand Operand::Shifted(int64_t elements) const {
  return {kind, index, layout, offset + elements * SizeOf(layout.dtype)};
}

Operand Operand::AsBits() const {
  return {kind, index, {BitsOf(layout.dtype), layout.shape, layout.strides}, offset};
}

std::byte* Operand::In(const KernelArgs& args) const {
  if (kind == Kind::kScratch) return args.scratch + offset;
  return static_cast<std::byte*>((kind == Kind::kInput ? args.inputs : args.outputs)[index]) +
         offset;
}

}  // namespace ortt::gpu
