// Arithmetic on single elements that gives torch's results, and is never undefined or a trap.
#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>

#include "core/base/error.h"

namespace ortt::scalar {

template <typename T>
concept Float = std::floating_point<T>;
template <typename T>
concept Number = !std::same_as<T, bool>;
template <typename T>
concept Integer = Number<T> && !Float<T>;

// Integers compute in an unsigned type, where overflow wraps as it does in torch.
template <typename T>
auto Wide(T x) {
  if constexpr (Float<T>) {
    return x;
  } else {
    return static_cast<uint64_t>(+x);
  }
}

template <typename T>
bool IsNaN(T x) {
  if constexpr (Float<T>) return std::isnan(x);
  return false;
}

template <typename T>
bool IsNegative(T x) {
  if constexpr (std::is_signed_v<T>) return x < 0;
  return false;
}

// Integer division traps for a divisor of 0, which throws here. It can also trap for -1, which the
// caller must handle.
template <std::integral T>
bool IsMinusOne(T divisor) {
  ORTT_CHECK(divisor != 0, "integer division by zero");
  return IsNegative(divisor) && divisor == static_cast<T>(-1);
}

template <Number T>
T Divide(T a, T b) {
  if constexpr (!Float<T>) {
    if (IsMinusOne(b)) return static_cast<T>(-Wide(a));
  }
  return a / b;
}

// The remainder with the sign of the dividend.
template <Number T>
T Fmod(T a, T b) {
  if constexpr (Float<T>) {
    return std::fmod(a, b);
  } else {
    return IsMinusOne(b) ? 0 : a % b;
  }
}

// The remainder with the sign of the divisor.
template <Number T>
T Modulo(T a, T b) {
  const T rest = Fmod(a, b);
  if constexpr (Float<T>) {
    if (rest == 0) return std::copysign(rest, b);
  }
  return rest != 0 && IsNegative(rest) != IsNegative(b) ? rest + b : rest;
}

template <Number T>
T Power(T base, T exponent) {
  if constexpr (Float<T>) {
    return std::pow(base, exponent);
  } else {
    if (IsNegative(exponent) && base != 1 && base != static_cast<T>(-1)) return 0;
    uint64_t result = 1;
    for (uint64_t square = Wide(base), bits = Wide(exponent); bits != 0; bits >>= 1) {
      if (bits & 1) result *= square;
      square *= square;
    }
    return static_cast<T>(result);
  }
}

template <Integer T>
bool IsInWord(T shift) {
  return Wide(shift) < 8 * sizeof(T);
}

template <Integer T>
T ShiftRight(T x, T by) {
  if (IsInWord(by)) return x >> by;
  return IsNegative(x) ? static_cast<T>(-1) : 0;
}

}  // namespace ortt::scalar
