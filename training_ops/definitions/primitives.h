// The scalar primitives: the element-wise operators that fused chains are made of. One row of the
// table in primitives.cc defines a primitive and says how each device computes it.
//
// Cast, BitCast and Where are not in the table, because they convert or select elements of any type
// instead of computing with them.
#pragma once

#include <span>
#include <string_view>

#include "core/graph/registry.h"
#include "training_ops/simd/scalar_loops.h"

namespace ortt {

struct Primitive {
  // An expression in the dialect of gpu/dialect.h. {a} and {b} are the inputs, and {T} their type.
  // For integers, {U} is an unsigned type in which overflow wraps, and {bits} is the width of {T}.
  // {b_is_minus_one} guards a division, because the lowest integer divided by -1 can trap.
  struct GpuSource {
    std::string_view floats;
    std::string_view integers = floats;
  };

  std::string_view name;

  // Marks a variant, which replaces the main row of the same name for calls with these attributes.
  // A variant gives only `scalar`, `vector` and `gpu`.
  bool (*is_variant_for)(const Attributes&) = nullptr;

  // A generic lambda on elements. Its signature gives the operator's number of inputs and its
  // result's type, and its constraints give the supported element types.
  cpu::ScalarLoops scalar;

  // An optional faster loop for float32, written with Highway.
  cpu::TileLoop vector = nullptr;

  GpuSource gpu;

  // These are the fields of OpDef with the same names.
  Values (*gradient)(const Backward&) = nullptr;
  Values (*expand)(const Call&) = nullptr;
  Values (*simplify)(const Call&) = nullptr;
  Values (*portable)(const Call&) = nullptr;
};

// The rows, with vector loops for the instruction set that Highway has chosen.
std::span<const Primitive> Primitives();

// The row that computes this call, or null if the operator is not a primitive.
const Primitive* FindPrimitive(std::string_view op, const Attributes& attributes);

}  // namespace ortt
