// Turns a function on elements into plain loops over tiles, which the compiler may vectorise.
#pragma once

#include <concepts>
#include <type_traits>

#include "training_ops/simd/tiles.h"

// A loop often writes over its own input, which would fail the compiler's test for overlap.
#if defined(__clang__)
#define ORTT_INDEPENDENT
#else
#define ORTT_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace ortt::cpu {

// The compiler vectorises bytes, but not bools.
template <typename T>
using Stored = std::conditional_t<std::same_as<T, bool>, uint8_t, T>;

// The loop that applies a stateless function to one or two inputs of type T. Null if the function
// does not accept that type.
template <typename Function, typename T>
TileLoop LoopOf() {
  if constexpr (std::invocable<Function, T>) {
    return [](const void* a, const void*, const void*, void* out, int64_t count) {
      using Result = Stored<std::invoke_result_t<Function, T>>;
      ORTT_INDEPENDENT
      for (int64_t i = 0; i < count; ++i) {
        static_cast<Result*>(out)[i] = Function()(T(static_cast<const Stored<T>*>(a)[i]));
      }
    };
  } else if constexpr (std::invocable<Function, T, T>) {
    return [](const void* a, const void* b, const void*, void* out, int64_t count) {
      using Result = Stored<std::invoke_result_t<Function, T, T>>;
      ORTT_INDEPENDENT
      for (int64_t i = 0; i < count; ++i) {
        static_cast<Result*>(out)[i] = Function()(T(static_cast<const Stored<T>*>(a)[i]),
                                                  T(static_cast<const Stored<T>*>(b)[i]));
      }
    };
  } else {
    return nullptr;
  }
}

// The loops of a generic lambda for all element types, and what its signature says about it.
struct ScalarLoops {
  template <typename Function>
  constexpr ScalarLoops(Function)  // NOLINT(google-explicit-constructor)
      : find([](DType dtype) {
          return Visit(dtype, []<typename T>(T) { return LoopOf<Function, T>(); });
        }) {
    ReadSignature<Function, double, int64_t, bool>();
  }

  TileLoop (*find)(DType input);  // Returns null for a type that the lambda does not accept.
  size_t arity = 0;
  bool returns_bool = false;

 private:
  // Looks at the first of the types that the function accepts.
  template <typename Function, typename T, typename... Others>
  constexpr void ReadSignature() {
    if constexpr (std::invocable<Function, T>) {
      arity = 1;
      returns_bool = std::same_as<std::invoke_result_t<Function, T>, bool>;
    } else if constexpr (std::invocable<Function, T, T>) {
      arity = 2;
      returns_bool = std::same_as<std::invoke_result_t<Function, T, T>, bool>;
    } else {
      ReadSignature<Function, Others...>();
    }
  }
};

}  // namespace ortt::cpu
