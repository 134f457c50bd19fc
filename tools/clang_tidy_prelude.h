// clang-tidy reads this first. libstdc++ hides std::source_location from Clang 14, and Abseil's
// headers need the type to exist.
#pragma once

#if !__has_builtin(__builtin_source_location)
namespace std {
struct source_location {
  static constexpr source_location current() { return {}; }
  constexpr const char* file_name() const { return ""; }
  constexpr unsigned line() const { return 0; }
};
}  // namespace std
#endif
