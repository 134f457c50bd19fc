// A tensor in one of a kernel call's inputs or outputs, or in its scratch memory.
#pragma once

#include "core/runtime/provider.h"

namespace ortt::gpu {

struct Operand {
  enum class Kind { kInput, kOutput, kScratch };

  static Operand Input(const KernelContext& context, int index) {
    return {Kind::kInput, index, context.input(index)};
  }
  static Operand Output(const KernelContext& context, int index) {
    return {Kind::kOutput, index, context.output(index)};
  }
  static Operand Scratch(KernelContext& context, DType dtype, int64_t count);

  // Has the planner copy the input first, unless it is row-major.
  static Operand RowMajor(KernelContext& context, int index) {
    return {Kind::kInput, index, context.RequireRowMajor(index)};
  }

  Operand Shifted(int64_t elements) const;
  Operand AsBits() const;
  std::byte* In(const KernelArgs& args) const;

  Kind kind = Kind::kInput;
  int index = 0;
  Layout layout;
  int64_t offset = 0;  // In bytes.
};

}  // namespace ortt::gpu
