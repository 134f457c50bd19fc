#include "training_ops/gpu/dialect.h"

#include <map>

#include "core/base/error.h"

namespace ortt::gpu {

std::string Prelude(int64_t lanes) {
  return Format("#define LANES {}", lanes) + R"(
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;

#define GROUP ((I)group)
#define FOR_VECTOR(width) UNROLL for (int e = 0; e < width; ++e)

// See Launch.
#define DIVIDE(x, name) \
  (sizeof(I) == 4 ? (I)(((u32)((u64)(u32)(x) * name##_factor >> 32) + (u32)(x)) >> name##_shift) : (x) / name)
#define REMAINDER(x, name) ((x) - DIVIDE(x, name) * name)
#define GET(name, index) name##_widened(name[index])
#define SET(name, index, value) name[index] = name##_rounded(value)
#define VECTOR(name, index) (*(GLOBAL name##_vector*)(name + (index)))

typedef union { float number; u32 bits; } Float;
FUNCTION float FloatOf(u32 bits) { Float x; x.bits = bits; return x.number; }
FUNCTION u32 BitsOf(float number) { Float x; x.number = number; return x.bits; }
#define ENDLESS FloatOf(0x7F800000u)

FUNCTION float From_bfloat16(u16 bits) { return FloatOf((u32)bits << 16); }

#ifndef CONVERTS_HALVES
FUNCTION u16 To_bfloat16(float x) {
  const u32 bits = BitsOf(x);
  return x != x ? 0x7FC0 : (u16)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

FUNCTION float From_float16(u16 bits) {
  const u32 rest = bits & 0x7FFF;
  const u32 size = rest < 0x400 ? BitsOf((float)rest * 5.9604644775390625e-8f)
                                : (rest << 13) + ((rest < 0x7C00 ? 112u : 224u) << 23);
  return FloatOf((u32)(bits & 0x8000) << 16 | size);
}

FUNCTION u16 To_float16(float x) {
  const u32 size = BitsOf(x) & 0x7FFFFFFFu;
  u32 rest = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  if (size < 113u << 23) rest = (u32)rint(FloatOf(size) * 16777216.0f);
  if (size >= 143u << 23) rest = x != x ? 0x7E00 : 0x7C00;
  return (u16)((BitsOf(x) >> 16 & 0x8000) | rest);
}
#endif

FUNCTION u64 IntegerPower(u64 base, u64 exponent) {
  u64 result = 1;
  for (; exponent != 0; exponent >>= 1, base *= base) result *= (exponent & 1) != 0 ? base : 1;
  return result;
}

// The same random stream as on the CPU: Philox4x32-10. A draw gives four elements, which lie 16
// apart in a block of 64.
typedef struct { float at[4]; } Draw;
FUNCTION Draw Philox(u64 seed, u64 stream, u64 counter) {
  u32 x[4] = {(u32)counter, (u32)(counter >> 32), (u32)stream, (u32)(stream >> 32)};
  UNROLL for (u32 pass = 0; pass < 10; ++pass) {
    const u64 product0 = (u64)x[0] * 0xD2511F53u, product1 = (u64)x[2] * 0xCD9E8D57u;
    x[0] = (u32)(product1 >> 32) ^ x[1] ^ ((u32)seed + pass * 0x9E3779B9u);
    x[2] = (u32)(product0 >> 32) ^ x[3] ^ ((u32)(seed >> 32) + pass * 0xBB67AE85u);
    x[1] = (u32)product1;
    x[3] = (u32)product0;
  }
  Draw draw;
  FOR_VECTOR(4) draw.at[e] = (float)(x[e] >> 8) * 5.9604644775390625e-8f;
  return draw;
}

FUNCTION float Uniform(u64 seed, u64 stream, u64 index) {
  const Draw draw = Philox(seed, stream, index / 64 * 16 + index % 16);
  const u32 word = (u32)(index / 16 % 4);
  return word == 0 ? draw.at[0] : word == 1 ? draw.at[1] : word == 2 ? draw.at[2] : draw.at[3];
}

// LARGER and SMALLER propagate NaN.
#define PLUS(a, b) ((a) + (b))
#define LARGER(a, b) ((a) >= (b) || (a) != (a) ? (a) : (b))
#define SMALLER(a, b) ((a) <= (b) || (a) != (a) ? (a) : (b))

// Records a bad value. The host throws an error after the plan's last step.
#define FAIL(culprit) (verdict[0] = 1, verdict[1] = (i64)(culprit))
)";
}

std::string_view TypeName(DType dtype) {
  using enum DType;
  static const std::map<DType, std::string_view> names = {
      {kFloat32, "float"}, {kFloat64, "double"}, {kFloat16, "u16"}, {kBFloat16, "u16"},
      {kBool, "u8"},       {kInt8, "i8"},        {kInt16, "i16"},   {kInt32, "i32"},
      {kInt64, "i64"},     {kUInt8, "u8"},       {kUInt16, "u16"},  {kUInt32, "u32"},
      {kUInt64, "u64"}};
  return names.at(dtype);
}

DType BitsOf(DType dtype) {
  using enum DType;
  const int64_t size = SizeOf(dtype);
  return size == 1 ? kUInt8 : size == 2 ? kUInt16 : size == 4 ? kUInt32 : kUInt64;
}

}  // namespace ortt::gpu
