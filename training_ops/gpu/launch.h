// Writes a kernel's source and its arguments together. Sizes are arguments, so that the source is
// the same for other shapes; and nothing from a model, such as a name, ever enters it.
#pragma once

#include "core/runtime/provider.h"
#include "training_ops/gpu/kernel_cache.h"

namespace ortt::gpu {

// Elements in the memory of a kernel call.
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

// In a body, `I` is a signed type that holds any size or offset, and 32 bits wide where it can be.
class Launch {
 public:
  Launch(KernelCache& cache, std::string title) : cache_(&cache), title_(std::move(title)) {}

  // These give the body a name for a type, a macro, a pointer, an `I`, and any other number.
  Launch& Type(const std::string& name, DType dtype);
  Launch& Define(const std::string& macro, const std::string& text);
  Launch& Pointer(const std::string& name, const Operand& operand);
  Launch& Size(const std::string& name, int64_t size);
  Launch& Number(const std::string& name, const Tensor& scalar);

  // Lets the body call FAIL. The host then waits for the kernel, and throws what `error` makes of
  // the culprit.
  Launch& MayFail(KernelContext& context, std::function<Error(int64_t)> error);

  // A thread for each `i` below `count`.
  Kernel ForEach(int64_t count, const std::string& body);
  // The body must hold for any LANES that is a power of two, up to kLanes.
  Kernel ForGroups(const Grid& grid, const std::string& body);

  KernelCache& cache() const { return *cache_; }

 private:
  struct Parameter {
    std::string declaration;
    std::optional<Operand> operand;
    Argument number;  // With no width if it is an `I`.
  };

  KernelCache* cache_;
  std::string title_;
  std::vector<Parameter> parameters_;
  std::string opening_, closing_;
  int64_t largest_ = 0;
  Operand failure_;
  std::function<Error(int64_t)> error_;
};

// One after another.
Kernel InSequence(std::vector<Kernel> kernels);

}  // namespace ortt::gpu
