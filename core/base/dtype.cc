#include "core/base/dtype.h"

#include <Eigen/Core>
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

// Eigen converts to a half type from float32 only, and rounding to nearest twice can break a tie
// the wrong way. So this truncates, and sets the last bit if anything was lost ("round to odd").
// A NaN keeps only its sign, since processors differ in how they convert a payload.
float RoundToOdd(double number) {
  if (std::isnan(number)) return std::signbit(number) ? -NAN : NAN;
  const auto nearest = static_cast<float>(number);
  auto bits = std::bit_cast<uint32_t>(nearest);
  if (std::abs(nearest) > std::abs(number)) --bits;
  return std::bit_cast<float>(nearest == number ? bits : bits | 1);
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
  if (dtype == DType::kBFloat16) return Eigen::numext::bit_cast<Eigen::bfloat16>(bits);
  return Eigen::numext::bit_cast<Eigen::half>(bits);
}

uint16_t ToHalf(DType dtype, double number) {
  const float single = RoundToOdd(number);
  if (dtype == DType::kBFloat16) return Eigen::numext::bit_cast<uint16_t>(Eigen::bfloat16(single));
  return Eigen::numext::bit_cast<uint16_t>(Eigen::half(single));
}

}  // namespace ortt
