// Random operators. Each is a pure function of a seed, so backward can draw the same numbers again.
#include <bit>
#include <numbers>

#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/formulas.h"

namespace ortt {
namespace {

void CheckSeed(Value seed) {
  ORTT_CHECK(seed.dtype() == DType::kInt64, "the seed must be int64");
  CheckShape("the seed", seed, {});
}

Value Seed(const Call& c) {
  Call seed{c.builder, "ortt::Seed"};
  if (c.attributes.Has("seed")) {
    seed.attributes.Set("start", c.op == "Dropout"
                                     ? c.attributes.Get<int64_t>("seed")
                                     : std::bit_cast<int32_t>(c.attributes.Get<float>("seed")));
  }
  return c.builder->Emit(seed)[0];
}

Value Uniform(Value seed, Value shape, int64_t stream = 0) {
  return Op("ortt::Uniform", {seed, shape}, {{"stream", stream}});
}

Values Dropout(const Call& c) {
  if (!c[2] || KnownScalar(c[2]) == 0) {
    return {c[0], Expand(c.builder->Scalar(DType::kBool, 1), ShapeOf(c[0]))};
  }
  Value ratio = c[1] ? Reshape(Widened(c[1]), Dims{}) : c.builder->Scalar(DType::kFloat32, 0.5);
  if (!KnownScalar(c[2])) ratio = Where(Reshape(c[2], Dims{}), ratio, 0);
  Require((ratio >= 0) & (ratio < 1), "the ratio must be in [0, 1)");
  const Value seed = Seed(c);
  return {Op("ortt::Dropout", {c[0], ratio, seed}, {{"stream", 0}}),
          Op("ortt::Kept", {seed, ShapeOf(c[0]), ratio}, {{"stream", 0}})};
}

Values MaskedDropout(const Call& c) {
  const Value kept = Op("ortt::Kept", {c[2], ShapeOf(c[0]), Cast(c[1], DType::kFloat32)},
                        {{"stream", c.attributes.Int("stream", 0)}});
  return {c[0] * Where(kept, Cast(1 / (1 - Cast(c[1], DType::kFloat64)), c[0].dtype()), 0)};
}

// Dropout's mask. A portable graph draws it from the generator of the runtime that runs it.
void DefineKept(Registry& registry) {
  registry.Add({
      .name = "ortt::Kept",
      .type = AlwaysType(DType::kBool),
      .shapes = [](const Call& c) -> Shapes {
        CheckSeed(c[0]);
        return {BroadcastShapes(c[1].integers(), c[2].shape())};
      },
      .size_inputs = {1},
      .lower = [](const Call& c) -> Values {
        return {Uniform(c[0], c[1], c.attributes.Int("stream", 0)) >= Cast(c[2], DType::kFloat32)};
      },
      .portable = [](const Call& c) -> Values {
        const Value ones = Expand(c.builder->Scalar(DType::kFloat32, 1), c[1]);
        const Value trains = c.builder->Scalar(DType::kBool, 1);
        return {Ops(2, "Dropout", {ones, Cast(c[2], DType::kFloat32), trains})[1]};
      },
  });
}

DType ResultType(const Call& c, DType fallback) {
  return c.attributes.Has("dtype") ? DTypeFromOnnx(c.attributes.Get<int64_t>("dtype")) : fallback;
}

// `draw(call, shape)` gives float32 numbers. The shape is the input's, or else an attribute.
OpDef Distribution(const char* name, Value (*draw)(const Call&, Value shape)) {
  return {.name = name, .expand = [draw](const Call& c) -> Values {
            const Value shape =
                c[0] ? ShapeOf(c[0]) : c.builder->Integers(c.attributes.Get<Dims>("shape"));
            return {Cast(draw(c, shape), ResultType(c, c[0] ? c[0].dtype() : DType::kFloat32))};
          }};
}

Value DrawUniform(const Call& c, Value shape) {
  const double low = c.attributes.Get("low", 0.F);
  return Uniform(Seed(c), shape) * (c.attributes.Get("high", 1.F) - low) + low;
}

// Box and Muller's transform.
Value DrawNormal(const Call& c, Value shape) {
  const Value seed = Seed(c);
  const Value radius = Sqrt(Log(1 - Uniform(seed, shape)) * -2);
  const Value normal = radius * Unary("Cos", Uniform(seed, shape, 1) * (2 * std::numbers::pi));
  return normal * c.attributes.Get("scale", 1.F) + c.attributes.Get("mean", 0.F);
}

Value DrawBernoulli(const Call& c, Value shape) {
  const Value probability = Widened(c[0]);
  return Cast(Uniform(Seed(c), shape), probability.dtype()) < probability;
}

// A sample is the number of classes whose cumulative probability a uniform number reaches.
Values Multinomial(const Call& c) {
  const Value probabilities = Unary("Softmax", Cast(c[0], DType::kFloat64));
  const Value bounds = Op("CumSum", {Unsqueeze(probabilities, {1}), c.builder->Integer(2)});
  const Value samples = c.builder->Integers({c.attributes.Int("sample_size", 1), 1});
  const Value drawn = Uniform(Seed(c), Concat({SizeAlong(c[0], 0), samples}, 0));
  const Value reached = Cast(bounds <= Cast(drawn, DType::kFloat64), DType::kInt64);
  return {Cast(Sum(reached, {2}, /*keep_axes=*/false), ResultType(c, DType::kInt32))};
}

}  // namespace

void DefineRandom(Registry& registry) {
  registry.Add({
      .name = "ortt::Seed",
      .type = AlwaysType(DType::kInt64),
      .portable = [](const Call& c) { return Values{c.builder->Integer(0)}; },
      .dynamic = true,
  });
  registry.Add({
      .name = "ortt::Uniform",
      .type = AlwaysType(DType::kFloat32),
      .shapes = [](const Call& c) -> Shapes {
        CheckSeed(c[0]);
        return {c[1].integers()};
      },
      .size_inputs = {1},
      .portable = [](const Call& c) -> Values {
        return {Op("RandomUniformLike", {Expand(c.builder->Scalar(DType::kFloat32, 0), c[1])})};
      },
  });
  registry.Add({
      .name = "ortt::Dropout",
      .shapes =
          [](const Call& c) {
            CheckSeed(c[2]);
            return SameShape(c);
          },
      .size_inputs = {1},
      .simplify = [](const Call& c) { return KnownScalar(c[1]) == 0 ? Values{c[0]} : Values(); },
      .lower = MaskedDropout,
      .portable = MaskedDropout,
      .gradient =
          [](const Backward& g) {
            return Values{Op(g.op, {g.dy, g[1], g[2]}, g.attributes)};
          },
      .passes = Leading(1),
  });
  DefineKept(registry);
  registry.Add({.name = "Dropout", .expand = Dropout});
  registry.Add(Distribution("RandomUniform", DrawUniform));
  registry.Add(Distribution("RandomUniformLike", DrawUniform));
  registry.Add(Distribution("RandomNormal", DrawNormal));
  registry.Add(Distribution("RandomNormalLike", DrawNormal));
  registry.Add(Distribution("Bernoulli", DrawBernoulli));
  registry.Add({.name = "Multinomial", .expand = Multinomial});
}

}  // namespace ortt
