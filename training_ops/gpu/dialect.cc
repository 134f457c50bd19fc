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

typedef union { float number; u32 bits; } Float;
FUNCTION float FloatOf(u32 bits) { Float x; x.bits = bits; return x.number; }
FUNCTION u32 BitsOf(float number) { Float x; x.number = number; return x.bits; }
#define ENDLESS FloatOf(0x7F800000u)

FUNCTION float From_bfloat16(u16 bits) { return FloatOf((u32)bits << 16); }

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

FUNCTION u64 IntegerPower(u64 base, u64 exponent) {
  u64 result = 1;
  for (; exponent != 0; exponent >>= 1, base *= base) result *= (exponent & 1) != 0 ? base : 1;
  return result;
}

// Element `index` of the same random stream as on the CPU: Philox4x32-10, in blocks of 64.
FUNCTION float Uniform(u64 seed, u64 stream, u64 index) {
  const u64 counter = index / 64 * 16 + index % 16;
  u32 x0 = (u32)counter, x1 = (u32)(counter >> 32), x2 = (u32)stream, x3 = (u32)(stream >> 32);
  for (u32 pass = 0; pass < 10; ++pass) {
    const u64 product0 = (u64)x0 * 0xD2511F53u, product1 = (u64)x2 * 0xCD9E8D57u;
    x0 = (u32)(product1 >> 32) ^ x1 ^ ((u32)seed + pass * 0x9E3779B9u);
    x2 = (u32)(product0 >> 32) ^ x3 ^ ((u32)(seed >> 32) + pass * 0xBB67AE85u);
    x1 = (u32)product1;
    x3 = (u32)product0;
  }
  const u32 word = (u32)(index / 16 % 4);
  return (float)((word == 0 ? x0 : word == 1 ? x1 : word == 2 ? x2 : x3) >> 8) * 5.9604644775390625e-8f;
}

// LARGER and SMALLER propagate NaN.
#define PLUS(a, b) ((a) + (b))
#define LARGER(a, b) ((a) >= (b) || (a) != (a) ? (a) : (b))
#define SMALLER(a, b) ((a) <= (b) || (a) != (a) ? (a) : (b))

// Reduces `value` across a team, and gives every member the result. The team is `along` lanes that
// are `step` apart, and this lane is number `member`. It has barriers, so every lane of the
// work-group must execute it.
#define COMBINE_TEAM(value, COMBINE, shared, step)                                       \
  shared[LANE] = value;                                                                  \
  BARRIER;                                                                               \
  for (I reach = along / 2; reach > 0; reach /= 2) {                                     \
    if (member < reach) shared[LANE] = COMBINE(shared[LANE], shared[LANE + reach * step]); \
    BARRIER;                                                                             \
  }                                                                                      \
  value = shared[LANE - member * step];                                                  \
  BARRIER

// Records a bad value. The host throws an error after the kernel has finished.
#define FAIL(culprit) (failure[0] = 1, failure[1] = (i64)(culprit))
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
