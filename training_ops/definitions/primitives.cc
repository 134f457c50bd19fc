#include "training_ops/definitions/primitives.h"

#include <algorithm>
#include <array>
#include <numbers>

#include "training_ops/definitions/formulas.h"
#include "training_ops/definitions/scalar_math.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "training_ops/definitions/primitives.cc"
#include <hwy/foreach_target.h>

#include "training_ops/simd/float_loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortt::HWY_NAMESPACE {
namespace {

namespace simd = cpu::HWY_NAMESPACE;
namespace hn = simd::hn;
using namespace scalar;
using simd::F;
using simd::VectorLoop;
using G = const Backward&;

// Removes an operation whose right operand is the scalar that changes nothing.
template <int kIdentity>
Values DropIdentity(const Call& c) {
  return KnownScalar(c[1]) == kIdentity && c[1].rank() == 0 ? Values{c[0]} : Values();
}

Values ZeroGradient(G g) { return {Zeros(g.dy, g.dy)}; }

// y = a - b * n, for a whole number n.
Values ModGradient(G g) { return {g.dy, -g.dy * Unary("Round", (g[0] - g.y) / g[1])}; }

// A tie splits the gradient evenly.
Values ExtremumGradient(G g) {
  const Value share = Where(Equal(g[0], g[1]), g.dy / 2, g.dy);
  const Value first_loses = g.op == "Max" ? g[0] < g[1] : g[0] > g[1];
  const Value second_loses = g.op == "Max" ? g[0] > g[1] : g[0] < g[1];
  return {Where(first_loses, 0, share), Where(second_loses, 0, share)};
}

// ONNX's Max and Min take any number of inputs.
Values ExpandToPairs(const Call& c) {
  if (c.inputs.size() == 2) return {};
  Value result = c[0];
  for (size_t index = 1; index < c.inputs.size(); ++index) result = Op(c.op, {result, c[index]});
  return {result};
}

// The limits at 0 are taken as 0, where the formulas would give NaN.
Values PowerGradient(G g) {
  const Value n = g[1];
  return {Where(Equal(n, 0), 0, g.dy * (n * Pow(g.x, n - 1))),
          g.dy * Where(Equal(g.x, 0) & (n >= 0), 0, g.y * Log(g.x))};
}

// ONNX lets the base and the exponent have different types.
Values ExpandMixedPower(const Call& c) {
  if (c[0].dtype() == c[1].dtype()) return {};
  const bool follows_base = IsFloat(c[0].dtype()) || !IsFloat(c[1].dtype());
  const DType common = Widened(c[follows_base ? 0 : 1]).dtype();
  return {Cast(Pow(Cast(c[0], common), Cast(c[1], common)), c[0].dtype())};
}

Values SimplifyPower(const Call& c) {
  const Value x = c[0];
  const std::optional<double> exponent = c[1].rank() == 0 ? KnownScalar(c[1]) : std::nullopt;
  if (exponent == 1) return {x};
  if (exponent == 2) return {x * x};
  if (exponent == 3) return {x * x * x};
  if (!IsFloat(x.dtype())) return {};
  if (exponent == 0.5) return {Sqrt(x)};
  if (exponent == -0.5) return {1 / Sqrt(x)};
  if (exponent == -1) return {1 / x};
  if (exponent == -2) return {1 / (x * x)};
  return {};
}

// These two use Kahan's corrections, which cancel the rounding error of 1 + x and of exp(x).
Values PortableLog1p(const Call& c) {
  const Value sum = c[0] + 1;
  return {Where(Equal(sum, 1), c[0], Where(sum > 2, Log(sum), Log(sum) * c[0] / (sum - 1)))};
}

Values PortableExpm1(const Call& c) {
  const Value less = Exp(c[0]) - 1;
  return {Where(Equal(less, 0), c[0], Where(Abs(c[0]) > 1, less, less * c[0] / Log(Exp(c[0]))))};
}

bool ShiftsRight(const Attributes& attributes) {
  const auto& direction = attributes.Get<std::string>("direction");
  ORTT_CHECK(direction == "LEFT" || direction == "RIGHT", "direction must be LEFT or RIGHT");
  return direction == "RIGHT";
}

constexpr auto kTable = std::to_array<Primitive>({
    // Arithmetic.
    {.name = "Add",
     .scalar = []<Number T>(T a, T b) -> T { return Wide(a) + Wide(b); },
     .vector = VectorLoop([](F a, F b) ORTT_SIMD { return hn::Add(a, b); }),
     .gpu = {"{a} + {b}", "({U}){a} + ({U}){b}"},
     .gradient =
         [](G g) {
           return Values{g.dy, g.dy};
         }},
    {.name = "Sub",
     .scalar = []<Number T>(T a, T b) -> T { return Wide(a) - Wide(b); },
     .vector = VectorLoop([](F a, F b) ORTT_SIMD { return hn::Sub(a, b); }),
     .gpu = {"{a} - {b}", "({U}){a} - ({U}){b}"},
     .gradient =
         [](G g) {
           return Values{g.dy, -g.dy};
         },
     .simplify = DropIdentity<0>},
    {.name = "Mul",
     .scalar = []<Number T>(T a, T b) -> T { return Wide(a) * Wide(b); },
     .vector = VectorLoop([](F a, F b) ORTT_SIMD { return hn::Mul(a, b); }),
     .gpu = {"{a} * {b}", "({U}){a} * ({U}){b}"},
     .gradient =
         [](G g) {
           return Values{g.dy * g[1], g.dy * g[0]};
         },
     .simplify = DropIdentity<1>},
    {.name = "Div",
     .scalar = []<Number T>(T a, T b) { return Divide(a, b); },
     .vector = VectorLoop([](F a, F b) ORTT_SIMD { return hn::Div(a, b); }),
     .gpu = {"{a} / {b}", "{b} == 0 ? 0 : {b_is_minus_one} ? ({T})(0 - ({U}){a}) : {a} / {b}"},
     .gradient =
         [](G g) {
           return Values{g.dy / g[1], -g.dy * (g[0] / g[1] / g[1])};
         },
     .simplify = DropIdentity<1>},
    {.name = "Mod",
     .scalar = []<Number T>(T a, T b) { return Modulo(a, b); },
     .gpu = {"fmod({a}, {b}) == 0 ? copysign(({T})0, {b}) : "
             "fmod({a}, {b}) + (({a} < 0) != ({b} < 0) ? {b} : 0)",
             "{b} == 0 || {b_is_minus_one} || {a} % {b} == 0 ? 0 : "
             "{a} % {b} + (({a} < 0) != ({b} < 0) ? {b} : 0)"},
     .gradient = ModGradient},
    {.name = "Mod",
     .is_variant_for = [](const Attributes& attributes) { return attributes.Flag("fmod"); },
     .scalar = []<Number T>(T a, T b) { return Fmod(a, b); },
     .gpu = {"fmod({a}, {b})", "{b} == 0 || {b_is_minus_one} ? 0 : {a} % {b}"}},
    {.name = "Pow",
     .scalar = []<Number T>(T a, T b) { return Power(a, b); },
     .gpu = {"pow({a}, {b})", "{b} < 0 && {a} != 1 && {a} != ({T})-1 ? 0 : IntegerPower({a}, {b})"},
     .gradient = PowerGradient,
     .expand = ExpandMixedPower,
     .simplify = SimplifyPower},
    {.name = "Max",
     .scalar = []<typename T>(T a, T b) { return a >= b || IsNaN(a) ? a : b; },
     .vector = VectorLoop([](F a, F b) ORTT_SIMD { return simd::Larger(a, b); }),
     .gpu = {"LARGER({a}, {b})"},
     .gradient = ExtremumGradient,
     .expand = ExpandToPairs},
    {.name = "Min",
     .scalar = []<typename T>(T a, T b) { return a <= b || IsNaN(a) ? a : b; },
     .vector = VectorLoop([](F a, F b) ORTT_SIMD { return simd::Smaller(a, b); }),
     .gpu = {"SMALLER({a}, {b})"},
     .gradient = ExtremumGradient,
     .expand = ExpandToPairs},
    {.name = "Neg",
     .scalar = []<Number T>(T x) -> T { return -Wide(x); },
     .vector = VectorLoop([](F x) ORTT_SIMD { return hn::Neg(x); }),
     .gpu = {"-{a}", "0 - ({U}){a}"},
     .gradient = [](G g) { return Values{-g.dy}; }},
    {.name = "Abs",
     .scalar = []<Number T>(T x) -> T {
       return x > 0 ? Wide(x) : std::is_signed_v<T> ? 0 - Wide(x) : 0;
     },
     .vector = VectorLoop([](F x) ORTT_SIMD { return hn::Abs(x); }),
     .gpu = {"fabs({a})", "{a} < 0 ? 0 - ({U}){a} : ({U}){a}"},
     .gradient = [](G g) { return Values{g.dy * Unary("Sign", g.x)}; }},
    {.name = "Sign",
     .scalar = []<Number T>(T x) -> T { return int{x > 0} - int{IsNegative(x)}; },
     .gpu = {"(i32)({a} > 0) - (i32)({a} < 0)"},
     .gradient = ZeroGradient},

    // Rounding and elementary functions.
    {.name = "Floor",
     .scalar = [](Float auto x) { return std::floor(x); },
     .gpu = {"floor({a})"},
     .gradient = ZeroGradient},
    {.name = "Ceil",
     .scalar = [](Float auto x) { return std::ceil(x); },
     .gpu = {"ceil({a})"},
     .gradient = ZeroGradient},
    {.name = "Round",
     .scalar = [](Float auto x) { return std::nearbyint(x); },
     .gpu = {"rint({a})"},
     .gradient = ZeroGradient},
    {.name = "Sqrt",
     .scalar = [](Float auto x) { return std::sqrt(x); },
     .vector = VectorLoop([](F x) ORTT_SIMD { return hn::Sqrt(x); }),
     .gpu = {"sqrt({a})"},
     .gradient = [](G g) { return Values{g.dy / (2 * g.y)}; }},
    {.name = "Reciprocal",
     .scalar = [](Float auto x) { return 1 / x; },
     .vector = VectorLoop([](F x) ORTT_SIMD { return hn::Div(simd::Splat(1.F), x); }),
     .gpu = {"1 / {a}"},
     .gradient = [](G g) { return Values{-g.dy * (g.y * g.y)}; }},
    {.name = "Exp",
     .scalar = [](Float auto x) { return std::exp(x); },
     .vector = VectorLoop([](F x) ORTT_SIMD { return simd::Exp(x); }),
     .gpu = {"exp({a})"},
     .gradient = [](G g) { return Values{g.dy * g.y}; }},
    {.name = "Log",
     .scalar = [](Float auto x) { return std::log(x); },
     .vector = VectorLoop([](F x) ORTT_SIMD { return simd::Log(x); }),
     .gpu = {"log({a})"},
     .gradient = [](G g) { return Values{g.dy / g.x}; }},
    {.name = "ortt::Expm1",
     .scalar = [](Float auto x) { return std::expm1(x); },
     .gpu = {"expm1({a})"},
     .gradient = [](G g) { return Values{g.dy * Exp(g.x)}; },
     .portable = PortableExpm1},
    {.name = "ortt::Log1p",
     .scalar = [](Float auto x) { return std::log1p(x); },
     .gpu = {"log1p({a})"},
     .gradient = [](G g) { return Values{g.dy / (g.x + 1)}; },
     .portable = PortableLog1p},
    {.name = "Sin",
     .scalar = [](Float auto x) { return std::sin(x); },
     .vector = VectorLoop([](F x) ORTT_SIMD { return simd::Sin(x); }),
     .gpu = {"sin({a})"},
     .gradient = [](G g) { return Values{g.dy * Unary("Cos", g.x)}; }},
    {.name = "Cos",
     .scalar = [](Float auto x) { return std::cos(x); },
     .vector = VectorLoop([](F x) ORTT_SIMD { return simd::Cos(x); }),
     .gpu = {"cos({a})"},
     .gradient = [](G g) { return Values{-g.dy * Unary("Sin", g.x)}; }},
    {.name = "Tan",
     .scalar = [](Float auto x) { return std::tan(x); },
     .gpu = {"tan({a})"},
     .gradient = [](G g) { return Values{g.dy * (1 + g.y * g.y)}; }},
    {.name = "Asin",
     .scalar = [](Float auto x) { return std::asin(x); },
     .gpu = {"asin({a})"},
     .gradient = [](G g) { return Values{g.dy / Sqrt((1 - g.x) * (1 + g.x))}; }},
    {.name = "Acos",
     .scalar = [](Float auto x) { return std::acos(x); },
     .gpu = {"acos({a})"},
     .gradient = [](G g) { return Values{-g.dy / Sqrt((1 - g.x) * (1 + g.x))}; }},
    {.name = "Atan",
     .scalar = [](Float auto x) { return std::atan(x); },
     .gpu = {"atan({a})"},
     .gradient = [](G g) { return Values{g.dy / (1 + g.x * g.x)}; }},
    {.name = "Sinh",
     .scalar = [](Float auto x) { return std::sinh(x); },
     .gpu = {"sinh({a})"},
     .gradient = [](G g) { return Values{g.dy * Unary("Cosh", g.x)}; }},
    {.name = "Cosh",
     .scalar = [](Float auto x) { return std::cosh(x); },
     .gpu = {"cosh({a})"},
     .gradient = [](G g) { return Values{g.dy * Unary("Sinh", g.x)}; }},
    {.name = "Asinh",
     .scalar = [](Float auto x) { return std::asinh(x); },
     .gpu = {"asinh({a})"},
     .gradient = [](G g) { return Values{g.dy / Sqrt(g.x * g.x + 1)}; }},
    {.name = "Acosh",
     .scalar = [](Float auto x) { return std::acosh(x); },
     .gpu = {"acosh({a})"},
     .gradient = [](G g) { return Values{g.dy / Sqrt((g.x - 1) * (g.x + 1))}; }},
    {.name = "Atanh",
     .scalar = [](Float auto x) { return std::atanh(x); },
     .gpu = {"atanh({a})"},
     .gradient = [](G g) { return Values{g.dy / ((1 - g.x) * (1 + g.x))}; }},
    {.name = "Tanh",
     .scalar = [](Float auto x) { return std::tanh(x); },
     .vector = VectorLoop([](F x) ORTT_SIMD { return simd::Tanh(x); }),
     .gpu = {"tanh({a})"},
     .gradient = [](G g) { return Values{g.dy * (1 - g.y * g.y)}; }},
    {.name = "Sigmoid",
     .scalar = [](Float auto x) { return 1 / (1 + std::exp(-x)); },
     .vector = VectorLoop([](F x) ORTT_SIMD { return simd::Sigmoid(x); }),
     .gpu = {"1 / (1 + exp(-{a}))"},
     .gradient = [](G g) { return Values{g.dy * (1 - g.y) * g.y}; }},
    {.name = "Erf",
     .scalar = [](Float auto x) { return std::erf(x); },
     .vector = VectorLoop([](F x) ORTT_SIMD { return simd::Erf(x); }),
     .gpu = {"erf({a})"},
     .gradient =
         [](G g) { return Values{g.dy * (2 * std::numbers::inv_sqrtpi) * Exp(-(g.x * g.x))}; }},

    // Comparisons and logic.
    {.name = "IsNaN",
     .scalar = [](Float auto x) -> bool { return std::isnan(x); },
     .gpu = {"{a} != {a}"}},
    {.name = "Equal",
     .scalar = []<typename T>(T a, T b) { return a == b; },
     .vector = VectorLoop([](F a, F b) ORTT_SIMD { return hn::Eq(a, b); }),
     .gpu = {"{a} == {b}"}},
    {.name = "Less",
     .scalar = []<typename T>(T a, T b) { return a < b; },
     .vector = VectorLoop([](F a, F b) ORTT_SIMD { return hn::Lt(a, b); }),
     .gpu = {"{a} < {b}"}},
    {.name = "LessOrEqual",
     .scalar = []<typename T>(T a, T b) { return a <= b; },
     .vector = VectorLoop([](F a, F b) ORTT_SIMD { return hn::Le(a, b); }),
     .gpu = {"{a} <= {b}"}},
    {.name = "And",
     .scalar = []<std::same_as<bool> T>(T a, T b) { return static_cast<bool>(a & b); },
     .gpu = {"{a} & {b}"}},
    {.name = "Or",
     .scalar = []<std::same_as<bool> T>(T a, T b) { return static_cast<bool>(a | b); },
     .gpu = {"{a} | {b}"}},
    {.name = "Xor",
     .scalar = []<std::same_as<bool> T>(T a, T b) { return a != b; },
     .gpu = {"{a} != {b}"}},
    {.name = "Not", .scalar = [](std::same_as<bool> auto x) { return !x; }, .gpu = {"{a} == 0"}},

    // Bits.
    {.name = "BitwiseAnd",
     .scalar = []<Integer T>(T a, T b) -> T { return a & b; },
     .gpu = {"{a} & {b}"}},
    {.name = "BitwiseOr",
     .scalar = []<Integer T>(T a, T b) -> T { return a | b; },
     .gpu = {"{a} | {b}"}},
    {.name = "BitwiseXor",
     .scalar = []<Integer T>(T a, T b) -> T { return a ^ b; },
     .gpu = {"{a} ^ {b}"}},
    {.name = "BitwiseNot", .scalar = []<Integer T>(T x) -> T { return ~x; }, .gpu = {"~{a}"}},
    {.name = "BitShift",
     .scalar = []<Integer T>(T x, T by) -> T { return IsInWord(by) ? Wide(x) << by : 0; },
     .gpu = {"(u64){b} < {bits} ? ({U}){a} << {b} : 0"}},
    {.name = "BitShift",
     .is_variant_for = ShiftsRight,
     .scalar = []<Integer T>(T x, T by) { return ShiftRight(x, by); },
     .gpu = {"(u64){b} < {bits} ? {a} >> {b} : {a} < 0 ? ({T})-1 : 0"}},
});

}  // namespace

// Highway compiles this file once for each instruction set. The column is extracted at compile
// time, so that code for the other columns is generated for the baseline instruction set alone.
const cpu::TileLoop* VectorColumn() {
  static constexpr auto kColumn = [] {
    std::array<cpu::TileLoop, kTable.size()> column{};
    std::ranges::transform(kTable, column.begin(), &Primitive::vector);
    return column;
  }();
  return kColumn.data();
}

}  // namespace ortt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortt {

HWY_EXPORT(VectorColumn);

std::span<const Primitive> Primitives() {
  static const auto table = [] {
    auto rows = HWY_NAMESPACE::kTable;
    const cpu::TileLoop* loops = HWY_DYNAMIC_DISPATCH(VectorColumn)();
    for (Primitive& row : rows) row.vector = *loops++;
    return rows;
  }();
  return table;
}

const Primitive* FindPrimitive(std::string_view op, const Attributes& attributes) {
  const Primitive* main_row = nullptr;
  for (const Primitive& row : Primitives()) {
    if (row.name != op) continue;
    if (!row.is_variant_for) {
      main_row = &row;
    } else if (row.is_variant_for(attributes)) {
      return &row;
    }
  }
  return main_row;
}

}  // namespace ortt
#endif
