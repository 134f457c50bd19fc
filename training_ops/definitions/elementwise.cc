// Registers the scalar primitives, and defines casts, Where, and the operators that expand to them.
#include <algorithm>
#include <cmath>

#include "training_ops/definitions/composite.h"
#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/primitives.h"

namespace ortt {
namespace {

DType TargetType(const Call& c, int) { return DTypeFromOnnx(c.attributes.Get<int64_t>("to")); }

OpDef DefinitionOf(const Primitive& primitive) {
  OpDef def = Elementwise(std::string(primitive.name), primitive.scalar.arity, primitive.gradient);
  if (primitive.scalar.returns_bool) def.type = AlwaysType(DType::kBool);
  def.expand = primitive.expand;
  def.simplify = primitive.simplify;
  def.portable = primitive.portable;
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

void DefineArithmetic(Registry& registry) {
  // ONNX has these two from opset 29 on. We write an older opset, so they become our own operators.
  registry.Add(
      Expansion("Expm1", [](const Call& c) { return Values{Unary("ortt::Expm1", c[0])}; }));
  registry.Add(
      Expansion("Log1p", [](const Call& c) { return Values{Unary("ortt::Log1p", c[0])}; }));
  registry.Add(Expansion("Sum", [](const Call& c) { return Values{SumOf(c.inputs)}; }));
  registry.Add(
      Expansion("Mean", [](const Call& c) { return Values{SumOf(c.inputs) / c.inputs.size()}; }));
}

void DefineCasts(Registry& registry) {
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
  registry.Add({
      .name = "Cast",
      .since = 6,
      .type = TargetType,
      .shapes = SameShape,
      .simplify =
          [](const Call& c) { return c[0].dtype() == TargetType(c, 0) ? Values{c[0]} : Values(); },
      // A half type has kernels to and from float32 and float64 only.
      .lower = [](const Call& c) -> Values {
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
}

void DefineLogic(Registry& registry) {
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
  for (const Primitive& primitive : Primitives()) {
    if (!primitive.is_variant_for) registry.Add(DefinitionOf(primitive));
  }
  DefineArithmetic(registry);
  DefineCasts(registry);
  DefineLogic(registry);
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
