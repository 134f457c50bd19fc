#include "core/base/dtype.h"

#include <array>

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

}  // namespace ortt
