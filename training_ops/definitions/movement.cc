// Operators that rearrange elements without looking at them. Most are strides, not copies.
#include <algorithm>

#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/formulas.h"
#include "training_ops/definitions/slicing.h"

namespace ortt {
namespace {

using G = const Backward&;

OpDef Alias(const char* name) {
  const auto first_input = [](const Call& c) { return Values{c[0]}; };
  return {
      .name = name,
      .lower = first_input,
      .portable = first_input,
      .gradient = [](G g) { return Values{g.dy}; },
      .rearranges = true,
  };
}

void DefineAliases(Registry& registry) {
  OpDef identity = Alias("Identity");
  identity.portable = nullptr;
  identity.copies = true;
  registry.Add(std::move(identity));

  OpDef detach = Alias("ortt::Detach");
  detach.passes = Leading(0);
  detach.gradient = nullptr;
  registry.Add(std::move(detach));

  OpDef clone = Alias("ortt::Clone");
  clone.rearranges = false;
  clone.saving = [](const Attributes& attributes, DType) {
    return attributes.Flag("is_small") ? Saving::kAlways : Saving::kIfNeeded;
  };
  registry.Add(std::move(clone));

  OpDef carried = Alias("ortt::WithGradientOf");
  carried.rearranges = false;
  carried.passes = [](const Call&, int input, int) { return input == 1; };
  carried.gradient = [](G g) { return Values{{}, g.dy}; };
  registry.Add(std::move(carried));
}

Dims ReshapeTarget(const Call& c) {
  const Dims source = c[0].shape();
  Dims target = c[1].integers();
  for (size_t axis = 0; axis < target.size(); ++axis) {
    if (target[axis] != 0 || c.attributes.Flag("allowzero")) continue;
    ORTT_CHECK(axis < source.size(), "there is no axis {} whose size to copy", axis);
    target[axis] = source[axis];
  }
  const Dims asked = target;
  if (const auto free = std::ranges::find(target, -1); free != target.end()) {
    *free = 1;
    ORTT_CHECK(Product(target) > 0, "the -1 in the shape {} is ambiguous", ToString(asked));
    *free = Product(source) / Product(target);
  }
  ORTT_CHECK(Product(target) == Product(source), "the shape {} is invalid for {} elements",
             ToString(asked), Product(source));
  return target;
}

Dims SqueezeTarget(const Call& c) {
  Dims shape = c[0].shape();
  for (const int64_t axis : c[1] ? c[1].integers() : Dims()) {
    int64_t& size = shape[NormalizeAxis(axis, std::ssize(shape))];
    ORTT_CHECK(size == 1, "axis {} does not have size 1", axis);
    size = -1;
  }
  std::erase(shape, c[1] ? -1 : 1);
  return shape;
}

Dims UnsqueezeTarget(const Call& c) {
  Dims axes = c[1].integers();
  Dims shape = c[0].shape();
  const int64_t rank = std::ssize(shape) + std::ssize(axes);
  for (int64_t& axis : axes) axis = NormalizeAxis(axis, rank);
  std::ranges::sort(axes);
  ORTT_CHECK(std::ranges::adjacent_find(axes) == axes.end(), "an axis is repeated");
  for (const int64_t axis : axes) shape.insert(shape.begin() + axis, 1);
  return shape;
}

Dims FlattenTarget(const Call& c) {
  const int64_t axis = c.attributes.Int("axis", 1);
  if (axis != c[0].rank()) NormalizeAxis(axis, c[0].rank());
  return {Product(SubDims(c[0].shape(), 0, axis)), Product(SubDims(c[0].shape(), axis))};
}

OpDef Reshaping(const char* name, Dims (*target)(const Call&)) {
  return {
      .name = name,
      .size_inputs = {1},
      .lower = [target](const Call& c) { return Values{Reshape(c[0], target(c))}; },
      .gradient = [](G g) { return Values{Reshape(g.dy, ShapeOf(g.x))}; },
      .rearranges = true,
  };
}

void DefineReshapes(Registry& registry) {
  OpDef reshape = Reshaping("Reshape", ReshapeTarget);
  reshape.lower = nullptr;
  reshape.shapes = [](const Call& c) { return Shapes{ReshapeTarget(c)}; };
  reshape.view = [](const Call&, const Layout& input, const Dims& shape) -> std::optional<View> {
    const std::optional<Layout> layout = input.Reshaped(shape);
    return layout ? std::optional(View{*layout}) : std::nullopt;
  };
  reshape.input_order = [](const Attributes&, int64_t rank, const Dims&) { return Iota(rank); };
  registry.Add(std::move(reshape));
  registry.Add(Reshaping("Squeeze", SqueezeTarget));
  registry.Add(Reshaping("Unsqueeze", UnsqueezeTarget));
  registry.Add(Reshaping("Flatten", FlattenTarget));
}

Dims Permutation(const Call& c) {
  Dims reversed = Iota(c[0].rank());
  std::ranges::reverse(reversed);
  Dims order = c.attributes.Get("perm", reversed);
  ORTT_CHECK(InversePermutation(order).size() == reversed.size(), "perm must have {} axes",
             reversed.size());
  return order;
}

void DefineStrides(Registry& registry) {
  registry.Add({
      .name = "Transpose",
      .shapes = [](const Call& c) { return Shapes{Permute(c[0].shape(), Permutation(c))}; },
      .view =
          [](const Call& c, const Layout& input, const Dims& shape) {
            return View{{input.dtype, shape, Permute(input.strides, Permutation(c))}};
          },
      .simplify =
          [](const Call& c) {
            return c.attributes.Has("perm") ? Values() : Values{Transpose(c[0], Permutation(c))};
          },
      .gradient = [](G g) -> Values {
        if (!g.attributes.Has("perm")) return {Unary("Transpose", g.dy)};
        return {Transpose(g.dy, InversePermutation(g.attributes.Get<Dims>("perm")))};
      },
      .input_order =
          [](const Attributes& attributes, int64_t, const Dims& preferred) {
            return Permute(attributes.Get<Dims>("perm"), preferred);
          },
      .rearranges = true,
  });
  registry.Add({
      .name = "Expand",
      .shapes =
          [](const Call& c) { return Shapes{BroadcastShapes(c[0].shape(), c[1].integers())}; },
      .size_inputs = {1},
      .view =
          [](const Call&, const Layout& input, const Dims& shape) {
            return View{{input.dtype, shape, input.BroadcastStrides(shape)}};
          },
      .gradient = [](G g) { return Values{SumToShape(g.dy, ShapeOf(g.x))}; },
      .rearranges = true,
  });
}

Dims SlicedShape(const Call& c, size_t first) {
  return SliceOf(Layout::RowMajor(c[0].dtype(), c[0].shape()), c, first).layout.shape;
}

Values PortableSliceScatter(const Call& c) {
  const Value places = Op("Slice", {Numbered(ShapeOf(c[0])), c[2], c[3], c[4], c[5]});
  return {Written(c[0], places, c[1], /*adds=*/false)};
}

void DefineSlices(Registry& registry) {
  registry.Add({
      .name = "Slice",
      .shapes = [](const Call& c) { return Shapes{SlicedShape(c, 1)}; },
      .size_inputs = {1, 2, 3, 4},
      .view = [](const Call& c, const Layout& input, const Dims&) { return SliceOf(input, c, 1); },
      .gradient =
          [](G g) {
            return Values{
                Op("ortt::SliceScatter", {Zeros(g.dy, g.x), g.dy, g[1], g[2], g[3], g[4]})};
          },
      .rearranges = true,
  });
  registry.Add({
      .name = "ortt::SliceScatter",
      .shapes =
          [](const Call& c) {
            CheckSameType({c[0], c[1]});
            CheckShape("updates", c[1], SlicedShape(c, 2));
            return SameShape(c);
          },
      .size_inputs = {2, 3, 4, 5},
      .simplify = [](const Call& c) -> Values {
        if (c[1].shape() == c[0].shape()) return {Op("Slice", {c[1], c[2], c[3], c[4], c[5]})};
        return Product(c[1].shape()) == 0 ? Values{c[0]} : Values();
      },
      .portable = PortableSliceScatter,
      .gradient = [](G g) -> Values {
        return {Op(g.op, {g.dy, Zeros(g.dy, g[1]), g[2], g[3], g[4], g[5]}),
                Op("Slice", {g.dy, g[2], g[3], g[4], g[5]})};
      },
  });
}

Shapes ConcatShapes(const Call& c) {
  CheckSameType(c.inputs);
  Dims shape = c[0].shape();
  const int64_t axis = NormalizeAxis(c.attributes.Get<int64_t>("axis"), c[0].rank());
  int64_t total = 0;
  for (const Value& part : c.inputs) {
    if (part.rank() == c[0].rank()) shape[axis] = part.shape()[axis];
    CheckShape("each part", part, shape);
    total += shape[axis];
    Product(Dims{total});
  }
  shape[axis] = total;
  return {shape};
}

Values ConcatGradient(G g) {
  const Value axes = g.builder->Integers({g.attributes.Get<int64_t>("axis")});
  Value start = g.builder->Integers({0});
  Values parts;
  for (const Value& part : g.inputs) {
    const Value end = start + Op("Gather", {ShapeOf(part), axes});
    parts.push_back(Op("Slice", {g.dy, std::exchange(start, end), end, axes}));
  }
  return parts;
}

}  // namespace

void DefineMovement(Registry& registry) {
  DefineAliases(registry);
  DefineReshapes(registry);
  DefineStrides(registry);
  DefineSlices(registry);
  registry.Add({
      .name = "Concat",
      .since = 4,
      .shapes = ConcatShapes,
      .simplify =
          [](const Call& c) {
            Values parts = c.inputs;
            std::erase_if(parts, [](Value part) { return Product(part.shape()) == 0; });
            return parts.size() == 1 ? parts : Values();
          },
      .gradient = ConcatGradient,
  });
}

}  // namespace ortt
