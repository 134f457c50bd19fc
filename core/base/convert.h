// Casts between element types, with a defined result for every value.
#pragma once

#include <concepts>
#include <cstdint>
#include <limits>

namespace ortt {

// An out-of-range float becomes the lowest integer, as on x86. A plain cast would be undefined.
template <typename To, typename From>
To Convert(From x) {
  if constexpr (std::floating_point<From> && std::integral<To> && !std::same_as<To, bool>) {
    if (std::same_as<To, uint64_t> && x >= 0 && x < 0x1p64) return static_cast<To>(x);
    using Via = std::conditional_t<std::same_as<To, int32_t>, int32_t, int64_t>;
    constexpr auto kLowest = static_cast<From>(std::numeric_limits<Via>::min());
    return static_cast<To>(x >= kLowest && x < -kLowest ? static_cast<Via>(x)
                                                        : std::numeric_limits<Via>::min());
  } else {
    return static_cast<To>(+x);
  }
}

}  // namespace ortt
