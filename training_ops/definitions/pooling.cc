// Pooling. Sums over windows are depthwise convolutions.
#include <cmath>

#include "training_ops/definitions/composite.h"
#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/window.h"

namespace ortt {
namespace {

using G = const Backward&;

Dims PooledShape(const Call& c, Value x) {
  const Window window(c.attributes, x.shape());
  return window.OutputShape(window.channels);
}

Value WindowSums(Value x, const Window& window) {
  if (window.channels == 0) return Reshape(x, window.OutputShape(0));
  Dims pads = window.pads_before;
  for (size_t axis = 0; axis < window.input.size(); ++axis) {  // Pad to the last window's end.
    const int64_t end = (window.output[axis] - 1) * window.strides[axis] + window.Extent(axis);
    pads.push_back(std::max<int64_t>(end - window.pads_before[axis] - window.input[axis], 0));
  }
  return Op("Conv", {x, Filled(x, Join(Dims{window.channels, 1}, window.kernel), 1)},
            {{"group", window.channels},
             {"strides", window.strides},
             {"dilations", window.dilations},
             {"pads", pads}});
}

Values AveragePool(const Call& c) {
  const Window window(c.attributes, c[0].shape());
  const bool counts_pads = c.attributes.Flag("count_include_pad");
  Value counts = ScalarLike(c[0], 1);
  for (size_t axis = 0; axis < window.input.size(); ++axis) {
    const int64_t end = (window.output[axis] - 1) * window.strides[axis] + window.Extent(axis);
    const int64_t padded = window.pads_before[axis] + window.input[axis] + window.pads_after[axis];
    if (counts_pads && window.dilations[axis] > 1 && end > padded) {
      Fail<ErrorKind::kUnsupported>(
          "ONNX's tests and onnxruntime disagree on count_include_pad for a dilated window that "
          "overhangs the padding");
    }
    const Value starts = Positions(*c.builder, window.output[axis]) * window.strides[axis];
    const Value taps = Unsqueeze(starts, {1}) - window.pads_before[axis] +
                       Positions(*c.builder, window.kernel[axis]) * window.dilations[axis];
    const Value counted = counts_pads ? taps < window.input[axis] + window.pads_after[axis]
                                      : (taps >= 0) & (taps < window.input[axis]);
    counts = Unsqueeze(counts, {-1}) * Sum(Cast(counted, c[0].dtype()), {1}, /*keep_axes=*/false);
  }
  return {WindowSums(c[0], window) / Max(counts, 1)};
}

int64_t NormOrder(const Call& c) {
  ORTT_CHECK(c.attributes.Int("p", 2) > 0, "p must be positive");
  return c.attributes.Int("p", 2);
}

Values LpPool(const Call& c) {
  const Window window(c.attributes, c[0].shape());
  return {Root(WindowSums(Pow(Abs(c[0]), NormOrder(c)), window), NormOrder(c))};
}

Value OverSpace(const char* reduction, Value x) { return Reduce(reduction, x, AxesFrom(x, 2)); }

// The index, in the flattened input, of the first largest element of each window.
Values MaxPoolIndices(const Call& c) {
  const Value x = Cast(c[0], DType::kFloat64);
  const Window window(c.attributes, x.shape());
  Dims order = Iota(x.rank());
  if (c.attributes.Flag("storage_order")) std::reverse(order.begin() + 2, order.end());
  const Value numbers = Cast(Positions(*c.builder, Product(x.shape())) + 1, DType::kFloat64);
  const Value numbered = Transpose(Reshape(numbers, Permute(x.shape(), order)), order);
  const Value places = Op("ortt::Unfold", {numbered}, c.attributes);  // 0 stands for padding.
  const Value patches = Where(places > 0, Op("ortt::Unfold", {x}, c.attributes), -INFINITY);
  const Value largest = Reduce("ReduceMax", patches, c.builder->Integers({3}));
  const Value wins = (places > 0) & (Equal(patches, largest) | Unary("IsNaN", patches));
  const Value first = Op("ArgMax", {Cast(wins, DType::kUInt8)}, {{"axis", 3}});
  const Value found = Cast(Op("GatherElements", {places, first}, {{"axis", 3}}), DType::kInt64) - 1;
  return {Reshape(Transpose(found, {0, 2, 1, 3}), window.OutputShape(window.channels))};
}

// The row-major indices of the maxima, whatever the call's own storage_order is.
Value WinnersOf(const Call& c, Value x) {
  return Op("ortt::MaxPoolIndices", {x}, c.attributes.With("storage_order", 0));
}

// Writes or adds `updates`, at the flat `indices`, into zeros of `shape`.
Value Scattered(Value updates, Value indices, Value shape, bool adds) {
  const Value zeros = Expand(ScalarLike(updates, 0), ProductOf(shape));
  return Reshape(Op("ortt::IndexPut", {zeros, indices, updates}, {{"accumulate", adds}}), shape);
}

// Treats each channel as an image, and spreads its gradient by a ConvTranspose with ones.
Value PortableAveragePoolGrad(const Call& pool, Value dy, int64_t) {
  Builder& b = *pool.builder;
  const Dims kernel = pool.attributes.Get<Dims>("kernel_shape");
  const Value shape = ShapeOf(pool[0]);
  const SymbolicWindow g(pool, shape, b.Integers(kernel), ShapeOf(dy));
  const Value ones = Filled(dy, Join(Dims{1, 1}, kernel), 1);
  const Value plane = Expand(ScalarLike(dy, 1), Concat({b.Integers({1, 1}), g.input}, 0));
  const Value inside = Op("Conv", {g.Fitted(plane, 1), ones}, g.steps);
  const Value shares = dy * (Op(pool.op, {plane}, pool.attributes) / Max(inside, 1));
  const Value planes = Concat(
      {ProductOf(Slice(shape, 0, 0, 2)), b.Integers({1}), Slice(ShapeOf(dy), 0, 2, INT64_MAX)}, 0);
  return Reshape(g.Fitted(Op("ConvTranspose", {Reshape(shares, planes), ones}, g.steps), -1),
                 shape);
}

void DefineMaxPool(Registry& registry) {
  registry.Add({
      .name = "MaxPool",
      .shapes = [](const Call& c) { return Shapes{PooledShape(c, c[0])}; },
      .expand = [](const Call& c) -> Values {
        if (c.output_count == 1) return {};
        return {Op(c.op, c.inputs, c.attributes),
                Op("ortt::MaxPoolIndices", c.inputs, c.attributes)};
      },
      .lower = [](const Call& c) { return Values{Gather(Flat(c[0]), WinnersOf(c, c[0]), 0)}; },
      .gradient =
          [](G g) {
            return Values{Op("ortt::MaxPoolGrad", {g.dy, g.x}, g.attributes)};
          },
  });
  registry.Add({
      .name = "ortt::MaxPoolIndices",
      .type = AlwaysType(DType::kInt64),
      .lower = MaxPoolIndices,
      .portable =
          [](const Call& c) { return Values{Ops(2, "MaxPool", c.inputs, c.attributes)[1]}; },
  });
  registry.Add({
      .name = "ortt::MaxPoolGrad",
      .shapes = [](const Call& c) -> Shapes {
        CheckSameType(c.inputs);
        CheckShape("dy", c[0], PooledShape(c, c[1]));
        return {c[1].shape()};
      },
      .portable =
          [](const Call& c) {
            return Values{Scattered(c[0], WinnersOf(c, c[1]), ShapeOf(c[1]), /*adds=*/true)};
          },
      .gradient = [](G g) { return Values{Gather(Flat(g.dy), WinnersOf(g, g[1]), 0)}; },
      .passes = Leading(1),
  });
}

Values MaxUnpool(const Call& c) {
  Dims shape = c[0].shape();
  const Dims kernel = c.attributes.Get<Dims>("kernel_shape");
  const Window window(c.attributes, Join(SubDims(shape, 0, 2), kernel));
  ORTT_CHECK(shape.size() == kernel.size() + 2, "kernel_shape does not fit the input's rank");
  for (size_t axis = 0; axis < kernel.size(); ++axis) {
    shape[axis + 2] = Product(Dims{shape[axis + 2], window.strides[axis]}) - window.strides[axis] +
                      kernel[axis] - window.pads_before[axis] - window.pads_after[axis];
  }
  // Overlapping windows may name one place twice. Only the value written last gets its gradient.
  const Value count = Flat(Count(c[0]));
  const Value writers = Scattered(Positions(count) + 1, Reshape(c[1], count),
                                  c[2] ? c[2] : c.builder->Integers(shape), /*adds=*/false);
  return {Gather(Concat({Filled(c[0], {1}, 0), Flat(c[0])}, 0), writers, 0)};
}

// The largest element of each bin is found along one axis, and then along the other.
Values MaxRoiPool(const Call& c) {
  const Dims bins = c.attributes.Get<Dims>("pooled_shape");
  ORTT_CHECK(c[0].rank() == 4 && bins.size() == 2 && Product(bins) > 0,
             "the input must have four axes, and pooled_shape two positive sizes");
  CheckShape("rois", c[1], {c[1].rank() == 2 ? c[1].shape()[0] : 0, 5});
  const auto column = [&](int64_t index) {
    return Cast(Slice(c[1], 1, index, index + 1), DType::kFloat32);
  };
  const auto corner = [&](int64_t index) {  // Rounded half away from zero.
    const Value scaled = column(index) * c.attributes.Get("spatial_scale", 1.F);
    return Unary("Sign", scaled) * Floor(Abs(scaled) + 0.5);
  };
  Value x = Gather(c[0], Flat(Cast(column(0), DType::kInt64)), 0);
  Value filled = c.builder->Scalar(DType::kBool, 1);
  for (const int64_t axis : {0, 1}) {  // [rois, channels, this axis, the other] each time.
    const Value start = corner(2 - axis);
    const Value step = Max(corner(4 - axis) - start + 1, 1) / bins[axis];
    const Value bin = Cast(Positions(*c.builder, bins[axis]), DType::kFloat32);
    const Value pixel = Cast(Positions(*c.builder, x.shape()[2]), DType::kFloat32);
    const Value inside = (pixel >= Unsqueeze(Floor(bin * step) + start, {2})) &
                         (pixel < Unsqueeze(Unary("Ceil", (bin + 1) * step) + start, {2}));
    const Value candidates =
        Where(Unsqueeze(inside, {1, 2}), Unsqueeze(Transpose(x, {0, 1, 3, 2}), {3}), -INFINITY);
    x = Op("ReduceMax", {candidates, c.builder->Integers({4})}, {{"keepdims", 0}});
    const Value any = Reduce("ReduceMax", inside, c.builder->Integers({2}));
    filled = filled & Unsqueeze(axis == 0 ? any : Transpose(any, {0, 2, 1}), {1});
  }
  return {Where(filled, x, 0)};
}

}  // namespace

void DefinePooling(Registry& registry) {
  DefineMaxPool(registry);
  registry.Add(LinearComposite("AveragePool", AveragePool));
  registry.Edit("AveragePool").portable_gradient = PortableAveragePoolGrad;
  registry.Add(Composite("LpPool", LpPool));
  registry.Add(LinearComposite("MaxUnpool", MaxUnpool, {2}));
  registry.Add(Composite("MaxRoiPool", MaxRoiPool));
  registry.Add(Expansion("GlobalAveragePool",
                         [](const Call& c) { return Values{OverSpace("ReduceMean", c[0])}; }));
  registry.Add(Expansion("GlobalMaxPool",
                         [](const Call& c) { return Values{OverSpace("ReduceMax", c[0])}; }));
  registry.Add(Expansion("GlobalLpPool", [](const Call& c) {
    return Values{Root(OverSpace("ReduceSum", Pow(Abs(c[0]), NormOrder(c))), NormOrder(c))};
  }));
}

}  // namespace ortt
