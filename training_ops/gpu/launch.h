// Builds a kernel's source and its arguments together. Sizes are passed as arguments, so one source
// serves many shapes. No text from a model, such as a name, ever enters the source.
#pragma once

#include "core/runtime/provider.h"
#include "training_ops/gpu/kernel_cache.h"

namespace ortt::gpu {

// A tensor in one of a kernel call's inputs or outputs, or in its scratch memory.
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

// In a kernel's body, `I` is the signed type for sizes and offsets. It has 32 bits if they all fit,
// and otherwise 64.
class Launch {
 public:
  Launch(KernelCache& cache, std::string title) : cache_(&cache), title_(std::move(title)) {}

  // Each of these declares a name for the body: a type, a macro, a pointer, a size of type `I`, or
  // a scalar of any other type.
  Launch& Type(const std::string& name, DType dtype);
  Launch& Define(const std::string& macro, const std::string& text);
  Launch& Pointer(const std::string& name, const Operand& operand);
  Launch& Size(const std::string& name, int64_t size);
  Launch& Number(const std::string& name, const Tensor& scalar);

  // Lets the body call FAIL(value). The host then waits for the kernel after each launch, and
  // throws `error(value)` if FAIL was called.
  Launch& MayFail(KernelContext& context, std::function<Error(int64_t)> error);

  // Runs the body in one thread for each `i` below `count`.
  Kernel ForEach(int64_t count, const std::string& body);
  // Runs the body in whole work-groups. It must be correct for any LANES that is a power of two, up
  // to kLanes.
  Kernel ForGroups(const Grid& grid, const std::string& body);

  KernelCache& cache() const { return *cache_; }

 private:
  struct Parameter {
    std::string declaration;
    std::optional<Operand> operand;
    Argument number;  // Its `bytes` is 0 for an `I`, whose width is chosen last.
  };

  KernelCache* cache_;
  std::string title_;
  std::vector<Parameter> parameters_;
  std::string opening_, closing_;
  int64_t largest_ = 0;
  Operand failure_;
  std::function<Error(int64_t)> error_;
};

// Joins kernels into one that runs them in order.
Kernel InSequence(std::vector<Kernel> kernels);

}  // namespace ortt::gpu
