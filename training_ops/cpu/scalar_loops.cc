#include "training_ops/cpu/scalar_loops.h"

#include <cmath>
#include <concepts>
#include <cstring>
#include <limits>
#include <map>
#include "core/base/convert.h"

// A loop often writes over its own input, which would fail the compiler's test for overlap.
#if defined(__clang__)
#define ORTT_INDEPENDENT
#else
#define ORTT_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace ortt::cpu {
namespace {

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

// Whether dividing by `divisor` needs care: 0 traps, and so can -1.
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

// The remainder with the sign of the dividend, and with that of the divisor.
template <Number T>
T Fmod(T a, T b) {
  if constexpr (Float<T>) {
    return std::fmod(a, b);
  } else {
    return IsMinusOne(b) ? 0 : a % b;
  }
}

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

// The compiler vectorises bytes, but not bools.
template <typename T>
using Stored = std::conditional_t<Number<T>, T, uint8_t>;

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

using Finder = TileLoop (*)(DType);

// A primitive's constraints say which types have a loop.
template <typename Function>
Finder Loops(Function) {
  return
      [](DType dtype) { return Visit(dtype, []<typename T>(T) { return LoopOf<Function, T>(); }); };
}

TileLoop WhereLoop(DType dtype) {
  return VisitWidth(dtype, []<typename T>(T) -> TileLoop {
    return [](const void* a, const void* b, const void* c, void* out, int64_t count) {
      ORTT_INDEPENDENT
      for (int64_t i = 0; i < count; ++i) {
        const T yes = static_cast<const T*>(b)[i];
        const T no = static_cast<const T*>(c)[i];
        static_cast<T*>(out)[i] = static_cast<const uint8_t*>(a)[i] != 0 ? yes : no;
      }
    };
  });
}

TileLoop CopyLoop(DType dtype) {
  return VisitWidth(dtype, []<typename T>(T) -> TileLoop {
    return [](const void* a, const void*, const void*, void* out, int64_t count) {
      std::memmove(out, a, count * sizeof(T));
    };
  });
}

// A half type is cast to and from the other floats only. All else goes by way of one of those.
template <DType kHalf>
TileLoop HalfLoop(DType from, DType to) {
  const DType other = from == kHalf ? to : from;
  if (!IsFloat(other) || IsHalf(other)) return nullptr;
  return VisitFloat(other, [&]<typename T>(T) {
    const auto widen = [](uint16_t bits) -> T { return FromHalf(kHalf, bits); };
    const auto narrow = [](T x) { return ToHalf(kHalf, x); };
    return from == kHalf ? LoopOf<decltype(widen), uint16_t>() : LoopOf<decltype(narrow), T>();
  });
}

TileLoop CastLoop(DType from, DType to) {
  using enum DType;
  if (from == kFloat16 || to == kFloat16) return HalfLoop<kFloat16>(from, to);
  if (from == kBFloat16 || to == kBFloat16) return HalfLoop<kBFloat16>(from, to);
  return Visit(to,
               [=]<typename To>(To) { return Loops([](auto x) { return Convert<To>(x); })(from); });
}

const std::map<std::string, Finder>& Primitives() {
  static const std::map<std::string, Finder> primitives = {
      {"Add", Loops([]<Number T>(T a, T b) -> T { return Wide(a) + Wide(b); })},
      {"Sub", Loops([]<Number T>(T a, T b) -> T { return Wide(a) - Wide(b); })},
      {"Mul", Loops([]<Number T>(T a, T b) -> T { return Wide(a) * Wide(b); })},
      {"Div", Loops([]<Number T>(T a, T b) { return Divide(a, b); })},
      {"Mod", Loops([]<Number T>(T a, T b) { return Modulo(a, b); })},
      {"Pow", Loops([]<Number T>(T a, T b) { return Power(a, b); })},
      {"Max", Loops([]<typename T>(T a, T b) { return a >= b || IsNaN(a) ? a : b; })},
      {"Min", Loops([]<typename T>(T a, T b) { return a <= b || IsNaN(a) ? a : b; })},
      {"Neg", Loops([]<Number T>(T x) -> T { return -Wide(x); })},
      {"Abs", Loops([]<Number T>(T x) -> T {
         return x > 0 ? Wide(x) : std::is_signed_v<T> ? 0 - Wide(x) : 0;
       })},
      {"Sign", Loops([]<Number T>(T x) -> T { return int{x > 0} - int{IsNegative(x)}; })},
      {"Floor", Loops([](Float auto x) { return std::floor(x); })},
      {"Ceil", Loops([](Float auto x) { return std::ceil(x); })},
      {"Round", Loops([](Float auto x) { return std::nearbyint(x); })},
      {"Sqrt", Loops([](Float auto x) { return std::sqrt(x); })},
      {"Reciprocal", Loops([](Float auto x) { return 1 / x; })},
      {"Exp", Loops([](Float auto x) { return std::exp(x); })},
      {"Log", Loops([](Float auto x) { return std::log(x); })},
      {"ortt::Expm1", Loops([](Float auto x) { return std::expm1(x); })},
      {"ortt::Log1p", Loops([](Float auto x) { return std::log1p(x); })},
      {"Sin", Loops([](Float auto x) { return std::sin(x); })},
      {"Cos", Loops([](Float auto x) { return std::cos(x); })},
      {"Tan", Loops([](Float auto x) { return std::tan(x); })},
      {"Asin", Loops([](Float auto x) { return std::asin(x); })},
      {"Acos", Loops([](Float auto x) { return std::acos(x); })},
      {"Atan", Loops([](Float auto x) { return std::atan(x); })},
      {"Sinh", Loops([](Float auto x) { return std::sinh(x); })},
      {"Cosh", Loops([](Float auto x) { return std::cosh(x); })},
      {"Asinh", Loops([](Float auto x) { return std::asinh(x); })},
      {"Acosh", Loops([](Float auto x) { return std::acosh(x); })},
      {"Atanh", Loops([](Float auto x) { return std::atanh(x); })},
      {"Tanh", Loops([](Float auto x) { return std::tanh(x); })},
      {"Sigmoid", Loops([](Float auto x) { return 1 / (1 + std::exp(-x)); })},
      {"Erf", Loops([](Float auto x) { return std::erf(x); })},
      {"IsNaN", Loops([](Float auto x) -> bool { return std::isnan(x); })},
      {"Equal", Loops([]<typename T>(T a, T b) { return a == b; })},
      {"Less", Loops([]<typename T>(T a, T b) { return a < b; })},
      {"LessOrEqual", Loops([]<typename T>(T a, T b) { return a <= b; })},
      {"And", Loops([]<std::same_as<bool> T>(T a, T b) { return static_cast<bool>(a & b); })},
      {"Or", Loops([]<std::same_as<bool> T>(T a, T b) { return static_cast<bool>(a | b); })},
      {"Xor", Loops([]<std::same_as<bool> T>(T a, T b) { return a != b; })},
      {"Not", Loops([](std::same_as<bool> auto x) { return !x; })},
      {"BitwiseAnd", Loops([]<Integer T>(T a, T b) -> T { return a & b; })},
      {"BitwiseOr", Loops([]<Integer T>(T a, T b) -> T { return a | b; })},
      {"BitwiseXor", Loops([]<Integer T>(T a, T b) -> T { return a ^ b; })},
      {"BitwiseNot", Loops([]<Integer T>(T x) -> T { return ~x; })},
      {"BitShift",
       Loops([]<Integer T>(T x, T by) -> T { return IsInWord(by) ? Wide(x) << by : 0; })},
      {"BitCast", CopyLoop},
      {"Where", WhereLoop},
  };
  return primitives;
}

}  // namespace

std::vector<std::string> PrimitiveNames() {
  std::vector<std::string> names = {"Cast"};
  for (const auto& [name, finder] : Primitives()) names.push_back(name);
  return names;
}

TileLoop FindLoop(const std::string& op, const Attributes& attributes, DType input, DType output) {
  if (op == "Cast") {
    const TileLoop fast =
        output == DType::kFloat32  ? FindFloatLoop(Format("Cast from {}", Name(input)))
        : input == DType::kFloat32 ? FindFloatLoop(Format("Cast to {}", Name(output)))
                                   : nullptr;
    return fast ? fast : CastLoop(input, output);
  }
  if (op == "Mod" && attributes.Int("fmod", 0) != 0) {
    return Loops([]<Number T>(T a, T b) { return Fmod(a, b); })(input);
  }
  if (op == "BitShift" && attributes.Get<std::string>("direction") != "LEFT") {
    ORTT_CHECK(attributes.Text("direction", "") == "RIGHT", "direction must be LEFT or RIGHT");
    return Loops([]<Integer T>(T x, T by) { return ShiftRight(x, by); })(input);
  }
  const TileLoop fast = input == DType::kFloat32 ? FindFloatLoop(op) : nullptr;
  return fast ? fast : Primitives().at(op)(input);
}

}  // namespace ortt::cpu
