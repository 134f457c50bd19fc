#include "core/base/dtype.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace ortt {
namespace {

struct Description {
  DType dtype;
  std::string_view name;
  int64_t size;
};

constexpr auto kTypes = std::to_array<Description>({
    {DType::kFloat32, "float32", 4},
    {DType::kFloat64, "float64", 8},
    {DType::kInt64, "int64", 8},
    {DType::kBool, "bool", 1},
    {DType::kInt32, "int32", 4},
    {DType::kInt16, "int16", 2},
    {DType::kInt8, "int8", 1},
    {DType::kUInt64, "uint64", 8},
    {DType::kUInt32, "uint32", 4},
    {DType::kUInt16, "uint16", 2},
    {DType::kUInt8, "uint8", 1},
    {DType::kFloat16, "float16", 2},
    {DType::kBFloat16, "bfloat16", 2},
    {DType::kOpaque, "opaque", 0},
    {DType::kUnknown, "unknown", 0},
});

const Description& Describe(DType dtype) {
  for (const Description& type : kTypes) {
    if (type.dtype == dtype) return type;
  }
  return kTypes.back();
}

}  // namespace

DType DTypeFromOnnx(int64_t number) {
  for (const Description& type : kTypes) {
    if (type.size > 0 && static_cast<int64_t>(type.dtype) == number) return type.dtype;
  }
  Fail<ErrorKind::kUnsupported>("ONNX element type {} is not supported", number);
}

std::string_view Name(DType dtype) { return Describe(dtype).name; }

int64_t SizeOf(DType dtype) { return Describe(dtype).size; }

float FromHalf(DType dtype, uint16_t bits) {
  if (dtype == DType::kBFloat16) return std::bit_cast<float>(uint32_t{bits} << 16);
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t rest = (bits & 0x7FFFU) << 13;
  if ((bits & 0x7C00) == 0x7C00) return std::bit_cast<float>(sign | rest | 0x7F800000);
  if ((bits & 0x7C00) == 0) return static_cast<float>(bits & 0x3FF) * (sign ? -0x1p-24F : 0x1p-24F);
  return std::bit_cast<float>(sign | rest) * 0x1p112F;  // The difference of the exponents' biases.
}

uint16_t ToHalf(DType dtype, double number) {
  const int fraction_bits = dtype == DType::kBFloat16 ? 7 : 10;
  const int bias = dtype == DType::kBFloat16 ? 127 : 15;
  const int infinity = (2 * bias + 1) << fraction_bits;
  const int sign = std::signbit(number) ? 0x8000 : 0;
  if (std::isnan(number)) return sign | infinity | 1 << (fraction_bits - 1);
  const int exponent = std::max(std::ilogb(number), 1 - bias);
  if (exponent > bias) return sign | infinity;
  // The leading 1 of the rounded digits, and any carry out of them, add to the exponent's field.
  const auto digits = std::lrint(std::ldexp(std::abs(number), fraction_bits - exponent));
  return sign | (((exponent + bias - 1) << fraction_bits) + digits);
}

}  // namespace ortt
