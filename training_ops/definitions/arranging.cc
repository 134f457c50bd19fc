// Operators that split, pad, repeat and shuffle, written in terms of those in movement.cc.
#include <algorithm>

#include "training_ops/definitions/composite.h"
#include "training_ops/definitions/definitions.h"

namespace ortt {
namespace {

// Without sizes, the parts are equal but for a smaller last one.
Values Split(const Call& c) {
  Builder& b = *c.builder;
  const int64_t count = c.output_count;
  ORTT_CHECK(c.attributes.Int("num_outputs", count) == count, "it must have num_outputs outputs");
  const Value axes = b.Integers({c.attributes.Int("axis", 0)});
  const Value size = Gather(ShapeOf(c[0]), axes, 0);
  const Value sizes = c[1] ? Reshape(Cast(c[1], DType::kInt64), Dims{count})
                           : Expand((size + (count - 1)) / count, b.Integers({count}));
  if (c[1]) {
    Require((sizes >= 0) & Equal(Total(sizes), size), "the sizes must add up to that of the axis");
  }
  const Value ends = Op("CumSum", {sizes, b.Integer(0)});
  Value start = b.Integers({0});
  Values parts;
  for (int64_t index = 0; index < count; ++index) {
    const Value end = Slice(ends, 0, index, index + 1);
    parts.push_back(Op("Slice", {c[0], std::exchange(start, end), end, axes}));
  }
  return parts;
}

// The padding before and after each axis. A negative amount crops.
struct Margins {
  explicit Margins(int64_t rank) : before(rank), after(rank) {}

  Dims before, after;
};

Value Cropped(Value x, const Margins& margins) {
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const int64_t start = std::max<int64_t>(-margins.before[axis], 0);
    const int64_t end = x.shape()[axis] + std::min<int64_t>(margins.after[axis], 0);
    ORTT_CHECK(start <= end, "the pads take more from axis {} than it has", axis);
    x = Slice(x, axis, start, end);
  }
  return x;
}

// Fills the result with `fill`, and writes over it the part of `x` that is not cropped.
Value PaddedWith(Value fill, Value x, const Margins& margins) {
  Dims shape = x.shape();
  Dims starts, ends;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    const int64_t size = shape[axis];
    const int64_t before = margins.before[axis];
    shape[axis] += before + margins.after[axis];
    ORTT_CHECK(shape[axis] >= 0, "the pads take more from axis {} than it has", axis);
    starts.push_back(std::clamp<int64_t>(before, 0, shape[axis]));
    ends.push_back(std::clamp<int64_t>(before + size, 0, shape[axis]));
    x = Slice(x, axis, starts.back() - before, ends.back() - before);
  }
  Builder& b = x.builder();
  const Value filled = Expand(Reshape(fill, Dims{}), b.Integers(shape));
  return Op("ortt::SliceScatter", {filled, x, b.Integers(starts), b.Integers(ends)});
}

Values Pad(const Call& c) {
  const std::string mode = Choice(c, "mode", {"constant", "reflect", "edge", "wrap"});
  const Dims pads = c[1].integers();
  const Dims axes = c[3] ? c[3].integers() : Iota(c[0].rank());
  ORTT_CHECK(pads.size() == 2 * axes.size(), "pads must have {} numbers", 2 * axes.size());
  for (const int64_t pad : pads)
    ORTT_CHECK(pad > INT32_MIN && pad < INT32_MAX, "a pad is too large");
  Margins margins(c[0].rank());
  for (size_t i = 0; i < axes.size(); ++i) {
    margins.before[NormalizeAxis(axes[i], c[0].rank())] = pads[i];
    margins.after[NormalizeAxis(axes[i], c[0].rank())] = pads[axes.size() + i];
  }
  if (mode == "constant") return {PaddedWith(c[2] ? c[2] : ScalarLike(c[0], 0), c[0], margins)};

  Value x = Cropped(c[0], margins);
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const int64_t size = x.shape()[axis];
    const int64_t before = std::max<int64_t>(margins.before[axis], 0);
    const int64_t after = std::max<int64_t>(margins.after[axis], 0);
    if (before + after == 0) continue;
    ORTT_CHECK(size > 0, "axis {} is empty, so it has nothing to repeat", axis);
    const Value at = Positions(*c.builder, before + size + after) - before;
    x = Gather(x,
               mode == "edge"   ? Min(Max(at, 0), size - 1)
               : mode == "wrap" ? Binary("Mod", at, size)
                                : Mirrored(at, size, /*repeats_edge=*/false),
               axis);
  }
  return {x};
}

Values PadGradient(const Backward& g) {
  const Value fill_share = Op("Pad", {Zeros(g.dy, g.x), g[1], ScalarLike(g.dy, 1), g[3]});
  return {Op("Pad", {g.dy, -g[1], {}, g[3]}),
          {},
          g[2] ? Reshape(Total(Where(fill_share > 0, g.dy, 0)), ShapeOf(g[2])) : Value()};
}

Values CenterCropPad(const Call& c) {
  const Dims target = c[1].integers();
  const Dims axes = c.attributes.Get("axes", Iota(c[0].rank()));
  ORTT_CHECK(target.size() == axes.size(), "the shape must have {} sizes", axes.size());
  Product(target);
  Margins margins(c[0].rank());
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t axis = NormalizeAxis(axes[i], c[0].rank());
    const int64_t change = target[i] - c[0].shape()[axis];
    margins.before[axis] = change / 2;
    margins.after[axis] = change - change / 2;
  }
  return {PaddedWith(ScalarLike(c[0], 0), c[0], margins)};
}

// Inserts an axis of size 1 before each axis, broadcasts along it, and merges each pair.
Values Tile(const Call& c) {
  const auto interleaved = [](Value outer, Value inner) {
    return Flat(Concat({Unsqueeze(outer, {1}), Unsqueeze(inner, {1})}, 1));
  };
  const Value shape = ShapeOf(c[0]);
  const Value spaced = Reshape(c[0], interleaved(shape * 0 + 1, shape));
  return {Reshape(Expand(spaced, interleaved(c[1], shape)), c[1] * shape)};
}

// The column index minus the row index, for each element of a matrix like x's last two axes.
Value Diagonals(Value x) {
  return Positions(SizeAlong(x, -1)) - Unsqueeze(Positions(SizeAlong(x, -2)), {1});
}

Values Trilu(const Call& c) {
  const Value k = c[1] ? Reshape(c[1], Dims{}) : c.builder->Integer(0);
  const Value diagonals = Diagonals(c[0]);
  return {Where(c.attributes.Flag("upper", true) ? diagonals >= k : diagonals <= k, c[0], 0)};
}

Values EyeLike(const Call& c) {
  const DType dtype = DTypeFromOnnx(c.attributes.Int("dtype", static_cast<int>(c[0].dtype())));
  const Value eye = Equal(Diagonals(c[0]), c.builder->Integer(c.attributes.Int("k", 0)));
  return {Cast(Reshape(eye, ShapeOf(c[0])), dtype)};
}

// Moves blocks between the channels and the two spatial axes.
Values ShuffleBlocks(const Call& c) {
  Builder& b = *c.builder;
  const int64_t size = c.attributes.Get<int64_t>("blocksize");
  ORTT_CHECK(size > 0 && size <= INT32_MAX, "blocksize must be positive");
  const bool to_space = c.op == "DepthToSpace";
  const Value block = b.Integers({size});
  const Value batch = SizeAlong(c[0], 0);
  const Value channels = SizeAlong(c[0], 1) / (to_space ? block * block : b.Integer(1));
  const Value height = SizeAlong(c[0], 2) / (to_space ? b.Integer(1) : block);
  const Value width = SizeAlong(c[0], 3) / (to_space ? b.Integer(1) : block);
  const Value spread = Concat({batch, channels, height, block, width, block}, 0);
  const Dims to_depth =
      Choice(c, "mode", {"DCR", "CRD"}) == "DCR" ? Dims{0, 3, 5, 1, 2, 4} : Dims{0, 1, 3, 5, 2, 4};
  if (!to_space) {
    return {Reshape(Transpose(Reshape(c[0], spread), to_depth),
                    Concat({batch, channels * block * block, height, width}, 0))};
  }
  const Value deep = Reshape(c[0], Gather(spread, b.Integers(to_depth), 0));
  return {Reshape(Transpose(deep, InversePermutation(to_depth)),
                  Concat({batch, channels, height * block, width * block}, 0))};
}

Values ReverseSequence(const Call& c) {
  const int64_t time = c.attributes.Int("time_axis", 0);
  const int64_t batch = c.attributes.Int("batch_axis", 1);
  ORTT_CHECK((time == 0 && batch == 1) || (time == 1 && batch == 0),
             "time_axis and batch_axis must be 0 and 1, in either order");
  const Value steps = SizeAlong(c[0], time);
  Require((c[1] >= 0) & (c[1] <= steps), "a sequence's length is out of range");
  const Value lengths = Along(batch, Reshape(c[1], SizeAlong(c[0], batch)), c[0]);
  const Value step = Along(time, Positions(steps), c[0]);
  const Value source = Where(step < lengths, lengths - 1 - step, step);
  return {Op("GatherElements", {c[0], Expand(source, ShapeOf(c[0]))}, {{"axis", time}})};
}

}  // namespace

void DefineArranging(Registry& registry) {
  registry.Add({.name = "Split", .expand = Split});
  registry.Add({.name = "Tile", .expand = Tile});
  registry.Add({.name = "Trilu", .expand = Trilu});
  registry.Add({.name = "EyeLike", .expand = EyeLike});
  registry.Add({.name = "DepthToSpace", .expand = ShuffleBlocks});
  registry.Add({.name = "SpaceToDepth", .expand = ShuffleBlocks});
  registry.Add({.name = "ReverseSequence", .expand = ReverseSequence});
  registry.Add(LinearComposite("CenterCropPad", CenterCropPad, {1}));

  OpDef pad = LinearComposite("Pad", Pad, {1, 3});
  pad.gradient = [repeating = pad.gradient](const Backward& g) {
    return g.attributes.Text("mode", "constant") == "constant" ? PadGradient(g) : repeating(g);
  };
  pad.portable_gradient = [](Call c, Value dy, int64_t input) {
    if (c[2]) c.inputs[2] = {};
    return GradientOfCopies(c, dy, input);
  };
  registry.Add(std::move(pad));
}

}  // namespace ortt
