// The exception that every layer throws, and the helpers that format it.
#pragma once

#include <fmt/base.h>

#include <stdexcept>
#include <string>

namespace ortt {

enum class ErrorKind {
  kInvalid,      // The model or the data breaks a rule.
  kOutOfRange,   // An index in the data lies outside its tensor.
  kUnsupported,  // The model is valid, but needs something that this runtime lacks.
};

class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  ErrorKind kind() const { return kind_; }

  // The same error, with `place` in front of its message.
  Error At(const std::string& place) const { return {kind_, place + ": " + what()}; }

 private:
  ErrorKind kind_;
};

std::string FormatArguments(fmt::string_view format, fmt::format_args arguments);

template <typename... Args>
std::string Format(fmt::format_string<const Args&...> format, const Args&... args) {
  return FormatArguments(format.get(), fmt::make_format_args(args...));
}

template <ErrorKind kKind = ErrorKind::kInvalid, typename... Args>
[[noreturn]] void Fail(fmt::format_string<const Args&...> format, const Args&... args) {
  throw Error(kKind, FormatArguments(format.get(), fmt::make_format_args(args...)));
}

// A macro, so that the message's arguments are evaluated only on failure.
#define ORTT_CHECK(condition, ...) ((condition) ? void() : ::ortt::Fail(__VA_ARGS__))

}  // namespace ortt
