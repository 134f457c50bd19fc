// Element types, and dispatch from a run-time type to a C++ type.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "core/base/error.h"

namespace ortt {

// The numbers are ONNX's.
enum class DType : int32_t {
  kOpaque = -1,  // A handle whose contents only host nodes read.
  kUnknown = 0,
  kFloat32 = 1,
  kUInt8 = 2,
  kInt8 = 3,
  kUInt16 = 4,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kFloat64 = 11,
  kUInt32 = 12,
  kUInt64 = 13,
  kBFloat16 = 16,
};

// Throws for a type that the runtime cannot hold.
DType DTypeFromOnnx(int64_t number);
std::string_view Name(DType dtype);
int64_t SizeOf(DType dtype);

// The half types are storage only: they have no C++ type, and arithmetic on them is in float32.
inline bool IsHalf(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }

inline bool IsFloat(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat64 || IsHalf(dtype);
}

// Convert between a half type's bits and a number. Rounding is to nearest, with ties to even.
float FromHalf(DType dtype, uint16_t bits);
uint16_t ToHalf(DType dtype, double number);

// Calls `visit(T{})` with the C++ type of a floating-point `dtype`.
template <typename Visitor>
decltype(auto) VisitFloat(DType dtype, Visitor&& visit) {
  if (dtype == DType::kFloat32) return visit(float{});
  if (dtype == DType::kFloat64) return visit(double{});
  Fail<ErrorKind::kUnsupported>("elements of type {} are not supported here", Name(dtype));
}

// Calls `visit(T{})` with the C++ type of `dtype`.
template <typename Visitor>
decltype(auto) Visit(DType dtype, Visitor&& visit) {
  // clang-format off
  switch (dtype) {
    case DType::kBool:   return visit(bool{});
    case DType::kInt8:   return visit(int8_t{});
    case DType::kInt16:  return visit(int16_t{});
    case DType::kInt32:  return visit(int32_t{});
    case DType::kInt64:  return visit(int64_t{});
    case DType::kUInt8:  return visit(uint8_t{});
    case DType::kUInt16: return visit(uint16_t{});
    case DType::kUInt32: return visit(uint32_t{});
    case DType::kUInt64: return visit(uint64_t{});
    default:             return VisitFloat(dtype, visit);
  }
  // clang-format on
}

// Calls `visit(T{})` with an unsigned type as wide as `dtype`, for code that only moves elements.
template <typename Visitor>
decltype(auto) VisitWidth(DType dtype, Visitor&& visit) {
  const int64_t size = SizeOf(dtype);
  if (size == 1) return visit(uint8_t{});
  if (size == 2) return visit(uint16_t{});
  if (size == 4) return visit(uint32_t{});
  return visit(uint64_t{});
}

}  // namespace ortt
