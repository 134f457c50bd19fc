// Activation functions and softmax.
#include <cmath>
#include <numbers>

#include "training_ops/definitions/composite.h"
#include "training_ops/definitions/definitions.h"

namespace ortt {
namespace {

using G = const Backward&;

constexpr double kInvSqrt2 = 1 / std::numbers::sqrt2;
constexpr double kInvSqrt2Pi = kInvSqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

float Alpha(const Call& c, float fallback) { return c.attributes.Get("alpha", fallback); }

bool UsesTanh(const Call& c) { return Choice(c, "approximate", {"none", "tanh"}) == "tanh"; }

// GELU is x * (1 + Gate(x)) / 2.
Value GeluGate(const Call& c) {
  const Value x = c[0];
  if (!UsesTanh(c)) return Unary("Erf", x * kInvSqrt2);
  return Tanh(x * (x * x * (2 * kInvSqrt2Pi * kGeluCubic) + 2 * kInvSqrt2Pi));
}

OpDef Gelu() {
  OpDef def = Elementwise("Gelu", 1, [](G g) -> Values {
    const Value gate = GeluGate(g);
    const Value square = g.x * g.x;
    const Value slope =
        UsesTanh(g) ? (1 - gate * gate) * (square * (3 * kGeluCubic) + 1) : Exp(square * -0.5);
    return {g.dy * (gate * 0.5 + 0.5 + g.x * slope * kInvSqrt2Pi)};
  });
  def.lower = [](const Call& c) { return Values{c[0] * (GeluGate(c) * 0.5 + 0.5)}; };
  return def;
}

OpDef Relu() {
  OpDef def = Elementwise("Relu", 1, [](G g) { return Values{Where(g.y <= 0, 0, g.dy)}; });
  def.lower = [](const Call& c) { return Values{Max(c[0], 0)}; };
  return def;
}

Values Clamp(const Call& c) {
  const Value raised = c[1] ? Max(c[0], c[1]) : c[0];
  return {c[2] ? Min(raised, c[2]) : raised};
}

// An element that lies on a bound keeps its gradient.
OpDef Clip() {
  OpDef def = Elementwise("Clip", 1, [](G g) -> Values {
    const Value low = g[1] ? g[1] : ScalarLike(g.x, -INFINITY);
    const Value high = g[2] ? g[2] : ScalarLike(g.x, INFINITY);
    return {Where((g.x >= low) & (g.x <= high), g.dy, 0),
            Where((g.x < low) & (low <= high), g.dy, 0),
            Where((g.x > high) | (high < low), g.dy, 0)};
  });
  def.shapes = nullptr;
  def.lower = Clamp;
  return def;
}

OpDef HardTanh() {
  OpDef def = Elementwise("ortt::HardTanh", 1, [](G g) -> Values {
    const Value inside = !g[1] ? g.y < g[2] : !g[2] ? g.y > g[1] : (g.y > g[1]) & (g.y < g[2]);
    return {Where(inside, g.dy, 0)};
  });
  def.shapes = nullptr;
  def.lower = def.portable = Clamp;
  def.passes = Leading(1);
  return def;
}

OpDef Softmax(const char* name, Value (*rule)(G, const Dims& axes)) {
  return {
      .name = name,
      .shapes =
          [](const Call& c) {
            NormalizeAxis(c.attributes.Int("axis", -1), c[0].rank());
            return SameShape(c);
          },
      .gradient = [rule](G g) { return Values{rule(g, {g.attributes.Int("axis", -1)})}; },
  };
}

// These are lowered only when planning, so that their own gradient rules apply. Differentiating
// their formulas would need more intermediate values.
void DefineWithSlopes(Registry& registry) {
  const auto add = [&](const char* name, Value (*formula)(const Call&), Value (*rule)(G)) {
    OpDef def = Elementwise(name, 1, [rule](G g) { return Values{rule(g)}; });
    def.lower = [formula](const Call& c) { return Values{formula(c)}; };
    registry.Add(std::move(def));
  };
  using C = const Call&;
  add(
      "LeakyRelu", [](C c) { return Where(c[0] < 0, c[0] * Alpha(c, 0.01F), c[0]); },
      [](G g) { return Where(g.x > 0, g.dy, g.dy * Alpha(g, 0.01F)); });
  add(
      "HardSigmoid",
      [](C c) { return Min(Max(c[0] * Alpha(c, 0.2F) + c.attributes.Get("beta", 0.5F), 0), 1); },
      [](G g) { return Where((g.y > 0) & (g.y < 1), g.dy * Alpha(g, 0.2F), 0); });
  add(
      "HardSwish", [](C c) { return c[0] * Min(Max(c[0] / 6 + 0.5, 0), 1); },
      [](G g) { return Where(g.x <= -3, 0, Where(g.x < 3, g.dy * (g.x / 3 + 0.5), g.dy)); });
  add(
      "Softplus", [](C c) { return Max(c[0], 0) + Unary("ortt::Log1p", Exp(-Abs(c[0]))); },
      [](G g) { return g.dy * Sigmoid(g.x); });
  add(
      "Elu", [](C c) { return Where(c[0] > 0, c[0], Unary("ortt::Expm1", c[0]) * Alpha(c, 1)); },
      [](G g) { return Where(g.x > 0, g.dy, g.dy * Exp(Where(g.x > 0, 0, g.x)) * Alpha(g, 1)); });
}

Value Swish(const Call& c) { return c[0] * Sigmoid(c[0] * Alpha(c, 1)); }

Value Elu(Value x, float alpha) { return Op("Elu", {x}, {{"alpha", alpha}}); }

Value Shrink(const Call& c) {
  const Value x = IsFloat(c[0].dtype()) ? c[0] : Cast(c[0], DType::kFloat64);
  const double bias = c.attributes.Get("bias", 0.F);
  const double bound = c.attributes.Get("lambd", 0.5F);
  return Cast(Where(x < -bound, x + bias, Where(x > bound, x - bias, 0)), c[0].dtype());
}

void DefineByFormulas(Registry& registry) {
  const auto add = [&](const char* name, Value (*formula)(const Call&)) {
    registry.Add(Expansion(name, [formula](const Call& c) { return Values{formula(c)}; }));
  };
  using C = const Call&;
  add("Celu", [](C c) {
    return Where(c[0] > 0, c[0], Elu(Where(c[0] > 0, 0, c[0]) / Alpha(c, 1), 1) * Alpha(c, 1));
  });
  add("Selu", [](C c) {
    return Elu(c[0], Alpha(c, 1.67326319F)) * c.attributes.Get("gamma", 1.05070102F);
  });
  add("PRelu", [](C c) { return Where(c[0] > 0, c[0], c[0] * c[1]); });
  add("ThresholdedRelu", [](C c) { return Where(c[0] > Alpha(c, 1), c[0], 0); });
  add("Softsign", [](C c) { return c[0] / (Abs(c[0]) + 1); });
  add("Mish", [](C c) { return c[0] * Tanh(Unary("Softplus", c[0])); });
  add("Shrink", Shrink);
  add("Swish", Swish);
  add("SwiGLU", [](C c) { return Swish(c) * c[1]; });
  add("GeGLU", [](C c) { return Op("Gelu", {c[0]}, c.attributes) * c[1]; });
  add("Hardmax", [](C c) {
    const int64_t axis = c.attributes.Int("axis", -1);
    const Value places = Along(axis, Positions(SizeAlong(c[0], axis)), c[0]);
    return Cast(Equal(places, Op("ArgMax", {c[0]}, {{"axis", axis}})), c[0].dtype());
  });
  registry.Edit("PRelu").since = 7;
}

}  // namespace

void DefineActivations(Registry& registry) {
  registry.Add(Relu());
  registry.Add(Gelu());
  registry.Add(Clip());
  registry.Add(HardTanh());
  registry.Add(Softmax("Softmax", [](G g, const Dims& axes) {
    return g.y * (g.dy - Sum(g.dy * g.y, axes, /*keep_axes=*/true));
  }));
  registry.Add(Softmax("LogSoftmax", [](G g, const Dims& axes) {
    const Value total = Sum(g.dy, axes, /*keep_axes=*/true);
    return g.dy - Exp(g.y) * total;
  }));
  DefineWithSlopes(registry);
  DefineByFormulas(registry);
}

}  // namespace ortt
