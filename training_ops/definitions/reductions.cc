// Sums, means, products, norms and extrema, and their cumulative forms.
#include <cmath>

#include "core/base/switches.h"
#include "training_ops/definitions/composite.h"
#include "training_ops/definitions/definitions.h"

namespace ortt {
namespace {

using G = const Backward&;

bool KeepsAxes(const Call& c) { return c.attributes.Flag("keepdims", true); }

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
  const bool all = axes.empty() && !c.attributes.Flag("noop_with_empty_axes");
  return all ? Iota(c[0].rank()) : axes;
}

// Restores the reduced axes, so that a value of the result's shape broadcasts against the input.
Value WithAxes(G g, Value reduced) {
  return KeepsAxes(g) || !g[1] ? reduced : Op("Unsqueeze", {reduced, g[1]});
}

// How many elements of `x` each element of `reduced` stands for.
Value ShareCount(Value x, Value reduced, DType dtype) {
  return Cast(Cast(Count(x), DType::kFloat64) / Cast(Count(reduced), DType::kFloat64), dtype);
}

// Kernels see only keepdims=1, and infer the reduced axes from the output's shape.
OpDef Reduction(const char* name, GradientRule gradient) {
  return {
      .name = name,
      .shapes =
          [](const Call& c) {
            return Shapes{ReducedShape(c[0].shape(), ReducedAxes(c), KeepsAxes(c))};
          },
      .size_inputs = {1},
      .simplify = [](const Call& c) -> Values {
        if (KeepsAxes(c)) return {};
        const Dims shape = ReducedShape(c[0].shape(), ReducedAxes(c), /*keep_axes=*/false);
        return {Reshape(Op(c.op, c.inputs, c.attributes.With("keepdims", 1)), shape)};
      },
      .gradient = std::move(gradient),
  };
}

// Equal extrema share the gradient evenly.
Values ExtremumGradient(G g) {
  const Value y = WithAxes(g, g.y);
  const Value hit = Equal(g.x, y) | (Unary("IsNaN", g.x) & Unary("IsNaN", y));
  const Value hits = SumToShape(Cast(hit, g.x.dtype()), ShapeOf(y));
  return {Where(hit, WithAxes(g, g.dy) / hits, 0)};
}

// Moves a negation, or a factor that all the terms share, out of a sum. That saves a pass over the
// data, and makes some sums in a normalisation layer's gradient equal, so that they merge.
Values Factored(Value terms, const Dims& shape) {
  Values factors;
  while (const std::optional<Node> node = terms.producer()) {
    const Call product = terms.builder().CallOf(*node);
    const auto is_shared = [&](int side) {
      return product.op == "Mul" && product[1 - side].shape() == terms.shape() &&
             BroadcastShapes(product[side].shape(), shape) == shape;
    };
    const bool negates = product.op == "Neg";
    const int side = is_shared(0) ? 0 : 1;
    if (!negates && !is_shared(side)) break;
    factors.push_back(negates ? Value() : product[side]);
    terms = product[1 - side];
  }
  if (factors.empty() || !IsEnabled("factor-sums")) return {};
  Value sum = SumToShape(terms, shape);
  for (size_t i = factors.size(); i-- > 0;) sum = factors[i] ? sum * factors[i] : -sum;
  return {sum};
}

Values PortableSumToShape(const Call& c) {
  const Value shrinks = Not(Equal(PaddedShape(c[1], Count(ShapeOf(c[0]))), ShapeOf(c[0])));
  return {Reshape(Reduce("ReduceSum", c[0], Flat(Unary("NonZero", shrinks))), c[1])};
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
        return count == 0 ? Values{Expand(ScalarLike(c[0], 0), c[1])}
                          : Factored(c[0], c[1].integers());
      },
      .portable = PortableSumToShape,
      .gradient = [](G g) { return Values{Expand(g.dy, ShapeOf(g.x))}; },
  });

  OpDef sum =
      Reduction("ReduceSum", [](G g) { return Values{Expand(WithAxes(g, g.dy), ShapeOf(g.x))}; });
  sum.lower = [](const Call& c) {
    return Values{SumToShape(c[0], ReducedShape(c[0].shape(), ReducedAxes(c), /*keep_axes=*/true))};
  };
  registry.Add(std::move(sum));

  OpDef mean = Reduction("ReduceMean", [](G g) {
    const Value dy = Widened(WithAxes(g, g.dy));  // A half type cannot hold the count.
    return Values{Expand(Cast(dy / ShareCount(g.x, g.y, dy.dtype()), g.x.dtype()), ShapeOf(g.x))};
  });
  mean.lower = [](const Call& c) -> Values {
    const Value total = Op("ReduceSum", c.inputs, c.attributes);
    return {total / ShareCount(c[0], total, total.dtype())};
  };
  registry.Add(std::move(mean));
}

// A sum of squares loses the variance of data that lie far from zero. So the data are first centred
// on the mean of `sample`, and the second pass corrects that mean.
Values MomentsAround(const Call& c, Value sample) {
  const Value rough = Reduce("ReduceMean", sample, c[1]);
  const Value centred = c[0] - rough;
  // Both sums come before either is read, so that they fuse into one pass.
  const Value total = Reduce("ReduceSum", centred, c[1]);
  const Value squares = Reduce("ReduceSum", centred * centred, c[1]);
  const Value count = ShareCount(c[0], rough, c[0].dtype());
  const Value error = total / count, power = squares / count;
  // The variance's gradient reads the mean. The Where changes no value, but makes a run that needs
  // a row's variance compute its mean too.
  const Value mean = rough + error;
  return {mean, Where(Equal(mean, mean), Max(power - error * error, 0), mean)};
}

// An eighth of a large image, so that the first pass costs little. The mean of any eighth is within
// sqrt(7) standard deviations of the whole's, and so at most three bits of the variance are lost.
Value SampleForMean(const Call& c) {
  constexpr int64_t kLeastElements = 1 << 16, kShare = 8;
  const Dims shape = c[0].shape();
  if (Product(shape) < kLeastElements || !IsEnabled("sample-means")) return c[0];
  for (const int64_t given : c[1].integers()) {
    const int64_t axis = NormalizeAxis(given, c[0].rank());
    // The sums of whole rows are left, since they fuse with the pass that writes the rows.
    if (axis + 1 < c[0].rank() && shape[axis] >= kShare)
      return Slice(c[0], axis, 0, CeilDiv(shape[axis], kShare));
  }
  return c[0];
}

// Every normalisation layer is these moments and element-wise arithmetic. Unlike two separate
// means, their gradient needs no reduction of its own.
OpDef MomentsDef() {
  return {
      .name = "ortt::Moments",
      .shapes =
          [](const Call& c) {
            return Shapes(2, ReducedShape(c[0].shape(), c[1].integers(), /*keep_axes=*/true));
          },
      .size_inputs = {1},
      .lower = [](const Call& c) -> Values {
        if (Product(c[0].shape()) == 0) {  // Zeros keep NaN out of a layer's weight gradients.
          const Value zeros = Sum(c[0], c[1].integers(), /*keep_axes=*/true);
          return {zeros, zeros};
        }
        return MomentsAround(c, SampleForMean(c));
      },
      .portable = [](const Call& c) { return MomentsAround(c, c[0]); },
      .gradient = [](G g) -> Values {
        const Value count = ShareCount(g.x, g.y, g.x.dtype());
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

// The first, or the last, of the places that hold the extremum or a NaN.
Values ArgExtremumByReductions(const Call& c) {
  const Value x = c[0];
  const int64_t axis = NormalizeAxis(c.attributes.Int("axis", 0), x.rank());
  const Value axes = c.builder->Integers({axis});
  Value hit = Equal(x, Reduce(c.op == "ArgMax" ? "ReduceMax" : "ReduceMin", x, axes));
  if (IsFloat(x.dtype())) hit = hit | Unary("IsNaN", x);
  const bool takes_last = c.attributes.Flag("select_last_index");
  const int64_t size = x.shape()[axis];
  const Value places = Where(hit, Along(axis, Positions(*c.builder, size), x),
                             c.builder->Integer(takes_last ? 0 : size));
  return {Reshape(Reduce(takes_last ? "ReduceMax" : "ReduceMin", places, axes),
                  ReducedShape(x.shape(), {axis}, KeepsAxes(c)))};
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
      .lower = ArgExtremumByReductions,
  };
}

// Multiplies pairwise until one element is left. Unlike y / x, the gradient is then right at zeros.
Values PairwiseProduct(const Call& c) {
  Value x = c[0];
  for (const int64_t given : ReducedAxes(c)) {
    const int64_t axis = NormalizeAxis(given, x.rank());
    if (x.shape()[axis] == 0) x = Sum(x, {axis}, /*keep_axes=*/true) + 1;
    for (int64_t size = x.shape()[axis]; size > 1; size = x.shape()[axis]) {
      const int64_t half = size / 2;
      const Value pairs = Slice(x, axis, 0, half) * Slice(x, axis, half, 2 * half);
      x = Concat({pairs, Slice(x, axis, 2 * half, size)}, axis);
    }
  }
  return {Reshape(x, ReducedShape(c[0].shape(), ReducedAxes(c), KeepsAxes(c)))};
}

Value IsInfinite(Value x) { return Equal(Abs(x), INFINITY); }

// The shift to subtract from exponents so that none overflows. The result does not depend on it.
Value ShiftBy(Value largest) { return Detach(Where(IsInfinite(largest), 0, largest)); }

Value LogAddExp(Value a, Value b) {
  const Value shift = ShiftBy(Max(a, b));
  const Value sum = Exp(a - shift) + Exp(b - shift);
  return Where(Equal(sum, 0), -INFINITY, Log(Where(Equal(sum, 0), 1, sum)) + shift);
}

// An inclusive prefix scan. Each round doubles the number of elements that each result combines.
Value Running(Value x, int64_t axis, Value (*combine)(Value, Value)) {
  const int64_t size = x.shape()[NormalizeAxis(axis, x.rank())];
  for (int64_t reach = 1; reach < size; reach *= 2) {
    const Value combined = combine(Slice(x, axis, 0, size - reach), Slice(x, axis, reach, size));
    x = Concat({Slice(x, axis, 0, reach), combined}, axis);
  }
  return x;
}

Values CumProd(const Call& c) {
  ORTT_CHECK(c[1].integers().size() == 1, "the axis must be a scalar");
  const int64_t axis = c[1].integers()[0];
  const auto turned = [&](Value x) { return c.attributes.Flag("reverse") ? Flip(x, axis) : x; };
  Value x = turned(c[0]);
  if (c.attributes.Flag("exclusive")) {
    x = Concat({Filled(x, Slice(x, axis, 0, 1).shape(), 1), Slice(x, axis, 0, -1)}, axis);
  }
  return {turned(Running(x, axis, [](Value a, Value b) { return a * b; }))};
}

// The sum of `x` over the axes that the call reduces.
Value SumLike(const Call& c, Value x) { return Op("ReduceSum", {x, c[1]}, c.attributes); }

void DefineNorms(Registry& registry) {
  const auto add = [&](const char* name, bool needs_floats, Value (*formula)(Value, const Call&)) {
    registry.Add(Expansion(name, [=](const Call& c) {
      const bool converts = needs_floats && !IsFloat(c[0].dtype());
      return Values{Cast(formula(converts ? Cast(c[0], DType::kFloat64) : c[0], c), c[0].dtype())};
    }));
  };
  using C = const Call&;
  add("ReduceL1", false, [](Value x, C c) { return SumLike(c, Abs(x)); });
  add("ReduceSumSquare", false, [](Value x, C c) { return SumLike(c, Pow(x, 2)); });
  add("ReduceL2", true, [](Value x, C c) { return Root(SumLike(c, Pow(x, 2)), 2); });
  add("ReduceLogSum", true, [](Value x, C c) { return Log(SumLike(c, x)); });
  add("ReduceLogSumExp", true, [](Value x, C c) {
    const Value shift = ShiftBy(Op("ReduceMax", {x, c[1]}, c.attributes.With("keepdims", 1)));
    const Value sum = SumLike(c, Exp(x - shift));
    return Log(sum) + Reshape(shift, ShapeOf(sum));
  });
}

}  // namespace

void DefineReductions(Registry& registry) {
  DefineSums(registry);
  registry.Add(MomentsDef());
  registry.Add(Reduction("ReduceMax", ExtremumGradient));
  registry.Add(Reduction("ReduceMin", ExtremumGradient));
  registry.Add(Reduction("ReduceProd", ThroughLowering));
  registry.Edit("ReduceProd").lower = PairwiseProduct;
  DefineNorms(registry);
  registry.Add(Composite("CumProd", CumProd, {1}));
  registry.Add(Composite("LogCumSumExp", [](const Call& c) {
    return Values{Running(c[0], c.attributes.Int("axis", 0), LogAddExp)};
  }));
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
        const bool is_reversed = g.attributes.Flag("reverse");
        return {Op("CumSum", {g.dy, g[1]}, g.attributes.With("reverse", !is_reversed))};
      },
  });
}

}  // namespace ortt
