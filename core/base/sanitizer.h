// Tells AddressSanitizer which bytes may be accessed in a block that we sub-allocate.
#pragma once

#include <cstdint>

#ifdef ORTT_SANITIZE
#include <sanitizer/asan_interface.h>
#endif

namespace ortt {

#ifdef ORTT_SANITIZE
inline constexpr bool kIsSanitized = true;
inline void Poison(void* start, int64_t bytes) { __asan_poison_memory_region(start, bytes); }
inline void Unpoison(void* start, int64_t bytes) { __asan_unpoison_memory_region(start, bytes); }
#else
inline constexpr bool kIsSanitized = false;
inline void Poison(void*, int64_t) {}
inline void Unpoison(void*, int64_t) {}
#endif

}  // namespace ortt
