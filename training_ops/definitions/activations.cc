// Activation functions, softmax, cross-entropy and dropout.
#include <cmath>
#include <numbers>

#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/formulas.h"

namespace ortt {
namespace {

using G = const Backward&;

constexpr double kInvSqrt2 = 1 / std::numbers::sqrt2;
constexpr double kInvSqrt2Pi = kInvSqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

bool UsesTanh(const Call& c) {
  return c.attributes.Get<std::string>("approximate", "none") == "tanh";
}

// GELU is x * (1 + Gate(x)) / 2.
Value GeluGate(const Call& c) {
  const Value x = c[0];
  if (!UsesTanh(c)) return Unary("Erf", x * kInvSqrt2);
  return Unary("Tanh", x * (x * x * (2 * kInvSqrt2Pi * kGeluCubic) + 2 * kInvSqrt2Pi));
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
  def.lower = [](const Call& c) { return Values{Binary("Max", c[0], 0)}; };
  return def;
}

Values Clamp(const Call& c) {
  const Value raised = c[1] ? Binary("Max", c[0], c[1]) : c[0];
  return {c[2] ? Binary("Min", raised, c[2]) : raised};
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
  def.since = 11;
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
  def.lower = Clamp;
  def.passes = Leading(1);
  return def;
}

OpDef Softmax(const char* name, Value (*rule)(G, const Dims& axes)) {
  return {
      .name = name,
      .since = 13,
      .shapes =
          [](const Call& c) {
            NormalizeAxis(c.attributes.Int("axis", -1), c[0].rank());
            return SameShape(c);
          },
      .gradient = [rule](G g) { return Values{rule(g, {g.attributes.Int("axis", -1)})}; },
  };
}

Shapes CrossEntropyShapes(const Call& c) {
  ORTT_CHECK(c[0].rank() == 2 && c[1].dtype() == DType::kInt64,
             "the logits must be a matrix, and the labels int64");
  const int64_t rows = c[0].shape()[0];
  CheckShape("labels", c[1], {rows});
  return {{rows}, {rows, 2}};
}

void DefineCrossEntropy(Registry& registry) {
  registry.Add({
      .name = "ortt::CrossEntropy",
      .shapes = CrossEntropyShapes,
      .gradient =
          [](G g) {
            return Values{
                Op("ortt::CrossEntropyGrad", {g[0], g[1], g.outputs.at(1), g.dy}, g.attributes)};
          },
      .passes = Leading(1),
  });
  registry.Add({
      .name = "ortt::CrossEntropyGrad",
      .shapes =
          [](const Call& c) {
            const Shapes forward = CrossEntropyShapes(c);
            CheckShape("statistics", c[2], forward[1]);
            CheckShape("dy", c[3], forward[0]);
            CheckSameType({c[0], c[2], c[3]});
            return SameShape(c);
          },
  });
}

}  // namespace

void DefineActivations(Registry& registry) {
  registry.Add(Elementwise("Sigmoid", 1, [](G g) { return Values{g.dy * (1 - g.y) * g.y}; }));
  registry.Add(Elementwise("Tanh", 1, [](G g) { return Values{g.dy * (1 - g.y * g.y)}; }));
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
  DefineCrossEntropy(registry);
  registry.Add({
      .name = "ortt::Dropout",
      .shapes =
          [](const Call& c) {
            ORTT_CHECK(c[2].dtype() == DType::kInt64, "the seed must be int64");
            CheckShape("the seed", c[2], {});
            return SameShape(c);
          },
      .size_inputs = {1},
      .gradient =
          [](G g) {
            return Values{Op(g.op, {g.dy, g[1], g[2]}, g.attributes)};
          },
      .passes = Leading(1),
  });
}

}  // namespace ortt
