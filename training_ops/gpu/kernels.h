// The table of GPU kernels, and what their files share.
#pragma once

#include <unordered_map>

#include "training_ops/gpu/launch.h"

namespace ortt::gpu {

// This limit bounds the number of strides that a kernel takes as arguments. Tensors with more axes
// are left to the CPU.
inline constexpr int64_t kMostAxes = 12;

struct KernelDef {
  std::function<Kernel(KernelContext&, KernelCache&)> prepare;
  std::function<bool(const Call&, const Capabilities&)> takes;  // If null, every call is accepted.
  bool takes_halves = false;
};

using KernelTable = std::unordered_map<std::string, KernelDef>;

void AddAttentionKernels(KernelTable& table);
void AddElementwiseKernels(KernelTable& table);
void AddGeneratorKernels(KernelTable& table);
void AddIndexingKernels(KernelTable& table);
void AddMatMulKernels(KernelTable& table);
void AddMovementKernels(KernelTable& table);
void AddRecurrentKernels(KernelTable& table);
void AddReductionKernels(KernelTable& table);
void AddSoftmaxKernels(KernelTable& table);
void AddWindowKernels(KernelTable& table);

inline bool OfFloats(const Call& call, const Capabilities&) { return IsFloat(call[0].dtype()); }

// The copy does nothing if both operands have the same address at run time.
Kernel Copy(KernelCache& cache, const Operand& from, const Operand& to);

// Any of the three matrices may be transposed.
Kernel Multiply(Driver& driver, const Multiplication& sizes, const Operand& a, const Operand& b,
                const Operand& c);

// Defines the macro `KEPT(index)`: the factor of type `T` that dropout applies to that element.
void DefineDropout(Launch& launch, const KernelContext& context, int seed_input, int ratio_input);

// Whether an element-wise node or a total can be part of a fused node.
bool CanChain(const Graph& graph, const Node& node, const Capabilities& capabilities);

// Whether a fused element-wise node's kernel is sure to stay within the device's limit on the
// size of arguments.
bool FitsArguments(const Graph& body, const Capabilities& capabilities);

}  // namespace ortt::gpu
