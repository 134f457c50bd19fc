// Arithmetic, comparisons and casts.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "training_ops/definitions/composite.h"
#include "training_ops/definitions/definitions.h"

namespace ortt {
namespace {

DType TargetType(const Call& c, int) { return DTypeFromOnnx(c.attributes.Get<int64_t>("to")); }

void DefineUnary(Registry& registry) {
  const auto add = [&](const char* name, Value (*rule)(const Backward&)) {
    registry.Add(Elementwise(name, 1, [rule](const Backward& g) { return Values{rule(g)}; }));
  };
  using G = const Backward&;
  add("Neg", [](G g) { return -g.dy; });
  add("Abs", [](G g) { return g.dy * Unary("Sign", g.x); });
  add("Sqrt", [](G g) { return g.dy / (2 * g.y); });
  add("Reciprocal", [](G g) { return -g.dy * (g.y * g.y); });
  add("Exp", [](G g) { return g.dy * g.y; });
  add("Log", [](G g) { return g.dy / g.x; });
  add("ortt::Expm1", [](G g) { return g.dy * Exp(g.x); });
  add("ortt::Log1p", [](G g) { return g.dy / (g.x + 1); });
  add("Sin", [](G g) { return g.dy * Unary("Cos", g.x); });
  add("Cos", [](G g) { return -g.dy * Unary("Sin", g.x); });
  add("Tan", [](G g) { return g.dy * (1 + g.y * g.y); });
  add("Asin", [](G g) { return g.dy / Sqrt((1 - g.x) * (1 + g.x)); });
  add("Acos", [](G g) { return -g.dy / Sqrt((1 - g.x) * (1 + g.x)); });
  add("Atan", [](G g) { return g.dy / (1 + g.x * g.x); });
  add("Sinh", [](G g) { return g.dy * Unary("Cosh", g.x); });
  add("Cosh", [](G g) { return g.dy * Unary("Sinh", g.x); });
  add("Asinh", [](G g) { return g.dy / Sqrt(g.x * g.x + 1); });
  add("Acosh", [](G g) { return g.dy / Sqrt((g.x - 1) * (g.x + 1)); });
  add("Atanh", [](G g) { return g.dy / ((1 - g.x) * (1 + g.x)); });
  add("Erf", [](G g) { return g.dy * (2 * std::numbers::inv_sqrtpi) * Exp(-(g.x * g.x)); });
  for (const char* step : {"Sign", "Floor", "Ceil", "Round"}) {
    add(step, [](G g) { return Zeros(g.dy, g.dy); });
  }
  // Standard from opset 29 on, which is newer than the models that we write.
  registry.Add(
      Expansion("Expm1", [](const Call& c) { return Values{Unary("ortt::Expm1", c[0])}; }));
  registry.Add(
      Expansion("Log1p", [](const Call& c) { return Values{Unary("ortt::Log1p", c[0])}; }));
}

// `neutral` is the right-hand operand that changes nothing.
OpDef Arithmetic(const char* name, double neutral, GradientRule gradient) {
  OpDef def = Elementwise(name, 2, std::move(gradient));
  def.simplify = [neutral](const Call& c) {
    return KnownScalar(c[1]) == neutral && c[1].rank() == 0 ? Values{c[0]} : Values();
  };
  return def;
}

// A tie splits the gradient evenly.
OpDef Extremum(const char* name, bool is_max) {
  OpDef def = Elementwise(name, 2, [is_max](const Backward& g) -> Values {
    const Value share = Where(Equal(g[0], g[1]), g.dy / 2, g.dy);
    const Value first_loses = is_max ? g[0] < g[1] : g[0] > g[1];
    const Value second_loses = is_max ? g[0] > g[1] : g[0] < g[1];
    return {Where(first_loses, 0, share), Where(second_loses, 0, share)};
  });
  def.expand = [name](const Call& c) -> Values {
    if (c.inputs.size() == 2) return {};
    Value result = c[0];
    for (size_t index = 1; index < c.inputs.size(); ++index)
      result = Binary(name, result, c[index]);
    return {result};
  };
  return def;
}

Values SimplifyPower(const Call& c) {
  const Value x = c[0];
  const std::optional<double> exponent = c[1].rank() == 0 ? KnownScalar(c[1]) : std::nullopt;
  if (exponent == 1) return {x};
  if (exponent == 2) return {x * x};
  if (exponent == 3) return {x * x * x};
  if (!IsFloat(x.dtype())) return {};
  if (exponent == 0.5) return {Unary("Sqrt", x)};
  if (exponent == -0.5) return {1 / Unary("Sqrt", x)};
  if (exponent == -1) return {1 / x};
  if (exponent == -2) return {1 / (x * x)};
  return {};
}

OpDef Power() {
  // The limits at 0 are taken as 0, where the formulas would give NaN.
  OpDef def = Elementwise("Pow", 2, [](const Backward& g) -> Values {
    const Value n = g[1];
    return {Where(Equal(n, 0), 0, g.dy * (n * Binary("Pow", g.x, n - 1))),
            g.dy * Where(Equal(g.x, 0) & (n >= 0), 0, g.y * Unary("Log", g.x))};
  });
  def.expand = [](const Call& c) -> Values {
    if (c[0].dtype() == c[1].dtype()) return {};
    const bool follows_base = IsFloat(c[0].dtype()) || !IsFloat(c[1].dtype());
    const DType common = Widened(c[follows_base ? 0 : 1]).dtype();
    return {Cast(Binary("Pow", Cast(c[0], common), Cast(c[1], common)), c[0].dtype())};
  };
  def.simplify = SimplifyPower;
  return def;
}

Value SumOf(const Values& terms) {
  Value total;
  for (const Value& term : terms) {
    if (term) total = total ? total + term : term;
  }
  ORTT_CHECK(total, "there is nothing to add");
  return total;
}

void DefineBinary(Registry& registry) {
  using G = const Backward&;
  registry.Add(Elementwise("Add", 2, [](G g) { return Values{g.dy, g.dy}; }));
  registry.Add(Arithmetic("Sub", 0, [](G g) { return Values{g.dy, -g.dy}; }));
  registry.Add(Arithmetic("Mul", 1, [](G g) { return Values{g.dy * g[1], g.dy * g[0]}; }));
  registry.Add(Arithmetic("Div", 1, [](G g) {
    return Values{g.dy / g[1], -g.dy * (g[0] / g[1] / g[1])};
  }));
  // y = a - b * n, for a whole number n.
  registry.Add(Elementwise("Mod", 2, [](G g) {
    return Values{g.dy, -g.dy * Unary("Round", (g[0] - g.y) / g[1])};
  }));
  registry.Add(Extremum("Max", /*is_max=*/true));
  registry.Add(Extremum("Min", /*is_max=*/false));
  registry.Add(Power());
  registry.Add(Expansion("Sum", [](const Call& c) { return Values{SumOf(c.inputs)}; }));
  registry.Add(
      Expansion("Mean", [](const Call& c) { return Values{SumOf(c.inputs) / c.inputs.size()}; }));
}

void DefineBits(Registry& registry) {
  for (const char* name : {"BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift"}) {
    registry.Add(Elementwise(name, 2));
  }
  registry.Add(Elementwise("BitwiseNot", 1));
  registry.Add({
      .name = "BitCast",
      .type = TargetType,
      .shapes =
          [](const Call& c) {
            ORTT_CHECK(SizeOf(c[0].dtype()) == SizeOf(TargetType(c, 0)),
                       "the widths must be equal");
            return SameShape(c);
          },
      .expand = [](const Call& c) -> Values {
        if (c[0].dtype() == TargetType(c, 0)) return {c[0]};
        if (TargetType(c, 0) != DType::kBool || SizeOf(c[0].dtype()) != 1) return {};
        return {Cast(c[0], DType::kBool)};
      },
      .passes = Leading(0),
      .elementwise = true,
  });
}

void DefineLogic(Registry& registry) {
  const auto add = [&](const char* name, size_t arity) {
    OpDef def = Elementwise(name, arity);
    def.type = AlwaysType(DType::kBool);
    registry.Add(std::move(def));
  };
  for (const char* name : {"Equal", "Less", "LessOrEqual", "And", "Or", "Xor"}) add(name, 2);
  for (const char* name : {"Not", "IsNaN"}) add(name, 1);
  registry.Add({.name = "Greater", .expand = [](const Call& c) { return Values{c[0] > c[1]}; }});
  registry.Add(
      {.name = "GreaterOrEqual", .expand = [](const Call& c) { return Values{c[0] >= c[1]}; }});
  registry.Add({.name = "IsInf", .expand = [](const Call& c) -> Values {
                  const auto is = [&](double infinity, const char* flag) {
                    return Equal(c[0], c.attributes.Flag(flag, true) ? infinity : NAN);
                  };
                  ORTT_CHECK(IsFloat(c[0].dtype()), "the input must be a float");
                  return {is(INFINITY, "detect_positive") | is(-INFINITY, "detect_negative")};
                }});
  registry.Add({
      .name = "Where",
      .type = [](const Call& c, int) { return c[1].dtype(); },
      .shapes = [](const Call& c) -> Shapes {
        ORTT_CHECK(c[0].dtype() == DType::kBool, "the condition must be bool");
        CheckSameType({c[1], c[2]});
        return {BroadcastShapes(c[0].shape(), BroadcastShapes(c[1].shape(), c[2].shape()))};
      },
      .simplify = [](const Call& c) -> Values {
        const std::optional<double> condition = KnownScalar(c[0]);
        if (!condition || c[0].rank() != 0) return {};
        return {Expand(c[*condition != 0 ? 1 : 2], ShapeOf(c[*condition != 0 ? 2 : 1]))};
      },
      .gradient = [](const Backward& g) -> Values {
        return {{}, Where(g[0], g.dy, 0), Where(g[0], 0, g.dy)};
      },
      .elementwise = true,
  });
}

}  // namespace

void DefineElementwise(Registry& registry) {
  DefineUnary(registry);
  DefineBinary(registry);
  DefineLogic(registry);
  DefineBits(registry);
  registry.Add({
      .name = "Cast",
      .since = 6,
      .type = TargetType,
      .shapes = SameShape,
      .simplify =
          [](const Call& c) { return c[0].dtype() == TargetType(c, 0) ? Values{c[0]} : Values(); },
      .lower =
          [](const Call& c) -> Values {  // Between a half type and one that is not a full float.
        return {Cast(Cast(c[0], DType::kFloat64), TargetType(c, 0))};
      },
      .gradient = [](const Backward& g) { return Values{Cast(g.dy, g.x.dtype())}; },
      .saving = [](const Attributes&,
                   DType from) { return IsHalf(from) ? Saving::kInputInstead : Saving::kIfNeeded; },
      .copies = true,
      .elementwise = true,
  });
  registry.Add({.name = "CastLike",
                .expand = [](const Call& c) { return Values{Cast(c[0], c[1].dtype())}; }});
  const auto add_up = [](const Call& c) { return Values{SumOf(c.inputs)}; };
  registry.Add({
      .name = "ortt::Accumulate",
      .type =
          [](const Call& c, int) {
            const auto term = std::ranges::find_if(c.inputs, [](Value x) { return !!x; });
            ORTT_CHECK(term != c.inputs.end(), "there is nothing to add");
            return term->dtype();
          },
      .lower = add_up,
      .portable = add_up,
      .gradient = [](const Backward& g) { return Values(g.inputs.size(), g.dy); },
      .optional_gradients_from = 0,
  });
}

}  // namespace ortt
