// The table of GPU kernels, and what their files share.
#pragma once

#include <unordered_map>

#include "training_ops/gpu/launch.h"

namespace ortt::gpu {

// It bounds the arguments of a kernel that takes strides. The CPU takes tensors with more axes.
inline constexpr int64_t kMostAxes = 12;

struct KernelDef {
  std::function<Kernel(KernelContext&, KernelCache&)> prepare;
  std::function<bool(const Call&, const Capabilities&)> takes;  // By default, every call.
  bool takes_halves = false;
};

using KernelTable = std::unordered_map<std::string, KernelDef>;

void AddAttentionKernels(KernelTable& table);
void AddElementwiseKernels(KernelTable& table);
void AddGeneratorKernels(KernelTable& table);
void AddIndexingKernels(KernelTable& table);
void AddMatMulKernels(KernelTable& table);
void AddMovementKernels(KernelTable& table);
void AddReductionKernels(KernelTable& table);
void AddSoftmaxKernels(KernelTable& table);
void AddWindowKernels(KernelTable& table);

inline bool OfFloats(const Call& call, const Capabilities&) { return IsFloat(call[0].dtype()); }

// It does nothing if the two turn out to start at the same place.
Kernel Copy(KernelCache& cache, const Operand& from, const Operand& to);

// Any of the three may be transposed.
Kernel Multiply(Driver& driver, const Multiplication& sizes, const Operand& a, const Operand& b,
                const Operand& c);

// Gives the body `KEPT(index)`: what dropout multiplies that element by, as a `T`.
void DefineDropout(Launch& launch, const KernelContext& context, int seed_input, int ratio_input);

// Whether the arguments of a fused element-wise node's kernels are sure to fit.
bool FitsArguments(const Graph& body, const Capabilities& capabilities);

}  // namespace ortt::gpu
