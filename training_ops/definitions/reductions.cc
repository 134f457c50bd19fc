// Sums, means, extrema and running sums.
#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/formulas.h"

namespace ortt {
namespace {

using G = const Backward&;

bool KeepsAxes(const Call& c) { return c.attributes.Int("keepdims", 1) != 0; }

// The shape of a reduction's result, with or without the reduced axes.
Dims ReducedShape(const Dims& input, const Dims& axes, bool keep_axes) {
  Dims shape = input;
  for (const int64_t axis : axes)
    shape[NormalizeAxis(axis, std::ssize(input))] = keep_axes ? 1 : -1;
  std::erase(shape, -1);
  return shape;
}

Dims ReducedAxes(const Call& c) {
  Dims axes = c[1] ? c[1].integers() : Dims();
  const bool all = axes.empty() && c.attributes.Int("noop_with_empty_axes", 0) == 0;
  return all ? Iota(c[0].rank()) : axes;
}

// A value of the result's shape, made to broadcast against the input.
Value WithAxes(G g, Value reduced) {
  return KeepsAxes(g) || !g[1] ? reduced : Op("Unsqueeze", {reduced, g[1]});
}

// How many elements of `x` each element of `reduced` stands for.
Value ShareCount(Value x, Value reduced) {
  const auto count = [](Value v) {
    return Cast(Op("ReduceProd", {ShapeOf(v)}, {{"keepdims", 0}}), DType::kFloat64);
  };
  return Cast(count(x) / count(reduced), x.dtype());
}

// Kernels see only the form that keeps its axes, and read them off the output's shape.
OpDef Reduction(const char* name, int since, GradientRule gradient) {
  return {
      .name = name,
      .since = since,
      .shapes =
          [](const Call& c) {
            return Shapes{ReducedShape(c[0].shape(), ReducedAxes(c), KeepsAxes(c))};
          },
      .size_inputs = {1},
      .simplify = [](const Call& c) -> Values {
        if (KeepsAxes(c)) return {};
        Attributes attributes = c.attributes;
        attributes.Set("keepdims", 1);
        const Dims shape = ReducedShape(c[0].shape(), ReducedAxes(c), /*keep_axes=*/false);
        return {Reshape(Op(c.op, c.inputs, attributes), shape)};
      },
      .gradient = std::move(gradient),
  };
}

// Equal extrema share the gradient evenly.
Values ExtremumGradient(G g) {
  const Value y = WithAxes(g, g.y);
  const Value hit = Equal(g.x, y) | (Unary("IsNaN", g.x) & Unary("IsNaN", y));
  const Value hits = Op("ortt::SumToShape", {Cast(hit, g.x.dtype()), ShapeOf(y)});
  return {Where(hit, WithAxes(g, g.dy) / hits, 0)};
}

void DefineSums(Registry& registry) {
  registry.Add({
      .name = "ortt::SumToShape",
      .shapes = [](const Call& c) -> Shapes {
        CheckShape("the input", c[0], BroadcastShapes(c[0].shape(), c[1].integers()));
        return {c[1].integers()};
      },
      .size_inputs = {1},
      .simplify = [](const Call& c) -> Values {
        const int64_t count = Product(c[0].shape());
        if (count == Product(c[1].integers())) return {Reshape(c[0], c[1])};
        return count == 0 ? Values{Expand(ScalarLike(c[0], 0), c[1])} : Values();
      },
      .gradient = [](G g) { return Values{Expand(g.dy, ShapeOf(g.x))}; },
  });

  OpDef sum = Reduction("ReduceSum", 13,
                        [](G g) { return Values{Expand(WithAxes(g, g.dy), ShapeOf(g.x))}; });
  sum.lower = [](const Call& c) {
    return Values{SumToShape(c[0], ReducedShape(c[0].shape(), ReducedAxes(c), /*keep_axes=*/true))};
  };
  registry.Add(std::move(sum));

  OpDef mean = Reduction("ReduceMean", 18, [](G g) {
    return Values{Expand(WithAxes(g, g.dy) / ShareCount(g.x, g.y), ShapeOf(g.x))};
  });
  mean.lower = [](const Call& c) -> Values {
    const Value total = Op("ReduceSum", c.inputs, c.attributes);
    return {total / ShareCount(c[0], total)};
  };
  registry.Add(std::move(mean));
}

// Every normalisation layer is these moments and element-wise arithmetic. Unlike two separate
// means, their gradient needs no reduction of its own.
OpDef Moments() {
  return {
      .name = "ortt::Moments",
      .size_inputs = {1},
      .lower = [](const Call& c) -> Values {
        if (Product(c[0].shape()) == 0) {  // Zeros keep NaN out of a layer's weight gradients.
          const Value zeros = Sum(c[0], c[1].integers(), /*keep_axes=*/true);
          return {zeros, zeros};
        }
        const Attributes exact_axes = {{"noop_with_empty_axes", 1}};
        const Value mean = Op("ReduceMean", c.inputs, exact_axes);
        const Value centred = c[0] - mean;
        return {mean, Op("ReduceMean", {centred * centred, c[1]}, exact_axes)};
      },
      .gradient = [](G g) -> Values {
        const Value count = ShareCount(g.x, g.y);
        Values terms;
        if (g.dy) terms.push_back(Expand(g.dy / count, ShapeOf(g.x)));
        if (const Value d_variance = g.gradients.back(); g.gradients.size() > 1 && d_variance) {
          const Value factor = d_variance * (2 / count);
          terms.push_back((g.x - g.y) * factor);
        }
        return {Op("ortt::Accumulate", terms)};
      },
  };
}

OpDef ArgExtremum(const char* name) {
  return {
      .name = name,
      .type = AlwaysType(DType::kInt64),
      .shapes = [](const Call& c) -> Shapes {
        const int64_t axis = NormalizeAxis(c.attributes.Int("axis", 0), c[0].rank());
        ORTT_CHECK(c[0].shape()[axis] > 0, "axis {} is empty", axis);
        return {ReducedShape(c[0].shape(), {axis}, KeepsAxes(c))};
      },
  };
}

}  // namespace

void DefineReductions(Registry& registry) {
  DefineSums(registry);
  registry.Add(Moments());
  registry.Add(Reduction("ReduceMax", 18, ExtremumGradient));
  registry.Add(Reduction("ReduceMin", 18, ExtremumGradient));
  registry.Add(Reduction("ReduceProd", 18, nullptr));
  registry.Add(ArgExtremum("ArgMax"));
  registry.Add(ArgExtremum("ArgMin"));
  registry.Add({
      .name = "CumSum",
      .shapes =
          [](const Call& c) {
            ORTT_CHECK(c[1].integers().size() == 1, "the axis must be a scalar");
            NormalizeAxis(c[1].integers()[0], c[0].rank());
            return SameShape(c);
          },
      .size_inputs = {1},
      .gradient = [](G g) -> Values {
        Attributes attributes = g.attributes;
        attributes.Set("reverse", g.attributes.Int("reverse", 0) == 0 ? 1 : 0);
        return {Op("CumSum", {g.dy, g[1]}, attributes)};
      },
  });
}

}  // namespace ortt
