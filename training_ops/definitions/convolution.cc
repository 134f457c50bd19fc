// Convolutions. One that no provider takes is lowered to im2col and a matrix product.
#include <algorithm>

#include "training_ops/definitions/composite.h"
#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/window.h"

namespace ortt {
namespace {

using G = const Backward&;

Value ToChannelsLast(Value x) { return Transpose(x, ChannelsLast(x.rank())); }

// `flat` holds the elements of `shape` with the channels innermost.
Value FromChannelsLast(Value flat, const Dims& shape) {
  const Dims order = ChannelsLast(std::ssize(shape));
  return Transpose(Reshape(flat, Permute(shape, order)), InversePermutation(order));
}

Dims PatchesShape(const Window& window) {
  return {window.batch, Product(window.output), window.channels, Product(window.kernel)};
}

// Whether each window is one element, and each element is in one window.
bool IsPointwise(const Window& window) {
  return Product(window.kernel) == 1 && Product(window.strides) == 1 &&
         window.input == window.output;
}

// A convolution's tensors as one matrix for each group.
class Matrices {
 public:
  explicit Matrices(const Call& call)
      : conv_(call),
        attributes_(call.attributes),
        rows_(conv_.x[0] * Product(conv_.window.output)) {
    attributes_.Set("kernel_shape", conv_.window.kernel);
  }

  Value Patches(Value x) const {
    return Grouped(Op("ortt::Unfold", {x}, attributes_), PatchWidth());
  }
  Value Outputs(Value y) const { return Grouped(ToChannelsLast(y), conv_.w[0] / conv_.groups); }
  Value Weights(Value w) const {
    return Reshape(w, {conv_.groups, conv_.w[0] / conv_.groups, PatchWidth()});
  }

  Value ToX(Value patches) const {
    const Value folded = Reshape(Transpose(patches, {1, 0, 2}), PatchesShape(conv_.window));
    return Op("ortt::Fold", {folded, patches.builder().Integers(conv_.x)}, attributes_);
  }
  Value ToY(Value outputs) const {
    return FromChannelsLast(Transpose(outputs, {1, 0, 2}), conv_.y);
  }
  Value ToW(Value weights) const { return Reshape(weights, conv_.w); }

 private:
  int64_t PatchWidth() const { return Product(SubDims(conv_.w, 1)); }
  Value Grouped(Value x, int64_t width) const {
    return Transpose(Reshape(x, {rows_, conv_.groups, width}), {1, 0, 2});
  }

  Convolution conv_;
  Attributes attributes_;
  int64_t rows_;
};

Value EachTransposed(Value matrices) { return Transpose(matrices, {0, 2, 1}); }

// The bias is a separate addition, which fuses with whatever follows.
Values SplitOffBias(const Call& c) {
  if (!c[2]) return {};
  Dims per_channel(c[0].rank() - 1, 1);
  per_channel[0] = c[1].shape()[0];
  return {Op("Conv", {c[0], c[1]}, c.attributes) + Reshape(c[2], per_channel)};
}

Value BiasGradient(G g) {
  const Value all_but_channels = Concat({g.builder->Integers({0}), AxesFrom(g.y, 2)}, 0);
  return Op("ReduceSum", {g.dy, all_but_channels}, {{"keepdims", 0}});
}

Values ConvGradient(G g) {
  const Value db = BiasGradient(g);
  const Value dw = Op("ortt::ConvGradWeight", {g.dy, g[0], ShapeOf(g[1])}, g.attributes);
  return {Op("ortt::ConvGradInput", {g.dy, g[1], ShapeOf(g[0])}, g.attributes), dw, db};
}

Shapes ConvGradShapes(const Call& c) {
  CheckSameType({c[0], c[1]});
  CheckShape("the output's gradient", c[0], Convolution(c).y);
  return {c[2].integers()};
}

Values PortableConvGradInput(const Call& c) {
  const SymbolicWindow g(c, c[2], Slice(ShapeOf(c[1]), 0, 2, INT64_MAX), ShapeOf(c[0]));
  const Attributes attributes = g.steps.With("group", c.attributes.Int("group", 1));
  return {g.Fitted(Op("ConvTranspose", {c[0], c[1]}, attributes), -1)};
}

// Convolves the input with the output's gradient, with the batch and channel axes swapped.
Values PortableConvGradWeight(const Call& c) {
  const SymbolicWindow g(c, ShapeOf(c[1]), Slice(c[2], 0, 2, INT64_MAX), ShapeOf(c[0]));
  const int64_t group = c.attributes.Int("group", 1);
  const auto swapped = [&](Value x, int64_t groups) {
    const Value count = c.builder->Integers({groups});
    const Value width = SizeAlong(x, 1) / count;
    const Value space = Slice(ShapeOf(x), 0, 2, INT64_MAX);
    const Value apart = Reshape(x, Concat({SizeAlong(x, 0), count, width, ProductOf(space)}, 0));
    return Reshape(Transpose(apart, {2, 1, 0, 3}),
                   Concat({width, count * SizeAlong(x, 0), space}, 0));
  };
  Attributes attributes = {{"group", group}};
  for (const auto& [name, value] : g.steps.entries()) {
    attributes.Set(name == "strides" ? "dilations" : "strides", value);
  }
  return {
      swapped(Op("Conv", {swapped(g.Fitted(c[1], 1), group), swapped(c[0], 1)}, attributes), 1)};
}

void DefineConv(Registry& registry) {
  registry.Add({
      .name = "Conv",
      .shapes = [](const Call& c) -> Shapes {
        CheckSameType(c.inputs);
        return {Convolution(c).y};
      },
      .simplify = SplitOffBias,
      .lower = [](const Call& c) -> Values {
        const Matrices m(c);
        return {m.ToY(MatMul(m.Patches(c[0]), EachTransposed(m.Weights(c[1]))))};
      },
      .gradient = ConvGradient,
      .depth = [](const Dims&, const Dims& weights) { return Product(SubDims(weights, 1)); },
  });
  registry.Add({
      .name = "ortt::ConvGradInput",
      .shapes = ConvGradShapes,
      .size_inputs = {2},
      .lower = [](const Call& c) -> Values {
        const Matrices m(c);
        return {m.ToX(MatMul(m.Outputs(c[0]), m.Weights(c[1])))};
      },
      .portable = PortableConvGradInput,
      .gradient = [](G g) -> Values {
        return {Op("Conv", {g.dy, g[1]}, g.attributes),
                Op("ortt::ConvGradWeight", {g[0], g.dy, ShapeOf(g[1])}, g.attributes)};
      },
  });
  registry.Add({
      .name = "ortt::ConvGradWeight",
      .shapes = ConvGradShapes,
      .size_inputs = {2},
      .lower = [](const Call& c) -> Values {
        const Matrices m(c);
        return {m.ToW(MatMul(EachTransposed(m.Outputs(c[0])), m.Patches(c[1])))};
      },
      .portable = PortableConvGradWeight,
      .gradient = [](G g) -> Values {
        return {Op("Conv", {g[1], g.dy}, g.attributes),
                Op("ortt::ConvGradInput", {g[0], g.dy, ShapeOf(g[1])}, g.attributes)};
      },
  });
}

void DefinePatches(Registry& registry) {
  registry.Add({
      .name = "ortt::Unfold",
      .shapes =
          [](const Call& c) {
            return Shapes{PatchesShape({c.attributes, c[0].shape()})};
          },
      .simplify = [](const Call& c) -> Values {
        const Window window(c.attributes, c[0].shape());
        if (!IsPointwise(window)) return {};
        return {Reshape(ToChannelsLast(c[0]), PatchesShape(window))};
      },
      .gradient =
          [](G g) {
            return Values{Op("ortt::Fold", {g.dy, ShapeOf(g.x)}, g.attributes)};
          },
  });
  registry.Add({
      .name = "ortt::Fold",
      .shapes = [](const Call& c) -> Shapes {
        CheckShape("patches", c[0], PatchesShape({c.attributes, c[1].integers()}));
        return {c[1].integers()};
      },
      .size_inputs = {1},
      .simplify = [](const Call& c) -> Values {
        if (!IsPointwise({c.attributes, c[1].integers()})) return {};
        return {FromChannelsLast(c[0], c[1].integers())};
      },
      .gradient = [](G g) { return Values{Op("ortt::Unfold", {g.dy}, g.attributes)}; },
  });
}

// The attributes of the convolution whose transpose a ConvTranspose is.
Attributes WithoutOutputSizes(Attributes attributes) {
  attributes.Erase("output_padding");
  attributes.Erase("output_shape");
  return attributes;
}

// Whether the matching Conv, with the same pads, maps the output's shape to the input's.
bool IsPlainTranspose(const Call& c) {
  const Attributes& a = c.attributes;
  const Dims extra = a.Get("output_padding", Dims());
  const Dims strides = a.Get("strides", Dims(extra.size(), 1));
  for (size_t axis = 0; axis < std::min(extra.size(), strides.size()); ++axis) {
    if (extra[axis] >= strides[axis]) return false;
  }
  return !a.Has("output_shape") && !a.Text("auto_pad", "").starts_with("SAME");
}

Values ConvTranspose(const Call& c) {
  const Dims x = c[0].shape();
  const Dims w = c[1].shape();
  ORTT_CHECK(x.size() > 2 && w.size() == x.size(), "the input and the weights must have one rank");
  const size_t rank = x.size() - 2;
  Attributes attributes = WithoutOutputSizes(c.attributes);
  attributes.Erase("auto_pad");
  const Window window(attributes, Join(Dims{1, 1}, Dims(rank, INT32_MAX)), SubDims(w, 2));
  const Dims extra = c.attributes.Get("output_padding", Dims(rank, 0));
  const Dims asked = c.attributes.Get("output_shape", Dims(rank, -1));
  ORTT_CHECK(extra.size() == rank && asked.size() >= rank, "an attribute has the wrong length");
  const std::string auto_pad = c.attributes.Text("auto_pad", "NOTSET");

  Dims whole = {x[0], Product(Dims{w[1], attributes.Int("group", 1)})};
  Dims shape = whole;
  Dims margins(2 * x.size());
  for (size_t axis = 0; axis < rank; ++axis) {
    const int64_t stretched = Product(Dims{x[axis + 2], window.strides[axis]});
    whole.push_back(stretched - window.strides[axis] + window.Extent(axis));
    const int64_t padded = whole.back() + Product(Dims{extra[axis]});
    int64_t before = window.pads_before[axis];
    int64_t size = padded - before - window.pads_after[axis];
    if (c.attributes.Has("output_shape") || auto_pad.starts_with("SAME")) {
      size = c.attributes.Has("output_shape") ? Product(Dims{asked[asked.size() - rank + axis]})
                                              : stretched;
      const int64_t total = std::max<int64_t>(padded - size, 0);
      before = auto_pad == "SAME_UPPER" ? total / 2 : total - total / 2;
    }
    shape.push_back(size);
    margins[axis + 2] = -before;
    margins[x.size() + axis + 2] = size + before - whole.back();
  }
  const bool is_plain = IsPlainTranspose(c);
  if (!is_plain) attributes.Erase("pads");
  Value y = Op("ortt::ConvGradInput", {c[0], c[1], c.builder->Integers(is_plain ? shape : whole)},
               attributes);
  if (!is_plain) y = Op("Pad", {y, c.builder->Integers(margins)});
  return {c[2] ? y + Along(1, c[2], y) : y};
}

Values ConvTransposeGradient(G g) {
  if (!IsPlainTranspose(g)) return ThroughLowering(g);
  const Attributes attributes = WithoutOutputSizes(g.attributes);
  return {Op("Conv", {g.dy, g[1]}, attributes),
          Op("ortt::ConvGradWeight", {g[0], g.dy, ShapeOf(g[1])}, attributes), BiasGradient(g)};
}

Values Col2Im(const Call& c) {
  const Dims columns = c[0].shape();
  const int64_t block = Product(c[2].integers());
  ORTT_CHECK(columns.size() == 3 && block > 0, "the input must have three axes, and blocks a size");
  const Value x = IsFloat(c[0].dtype()) ? c[0] : Cast(c[0], DType::kFloat64);
  const Value blocks = Reshape(x, {columns[0], columns[1] / block, block, columns[2]});
  const Dims shape = Join(SubDims(blocks.shape(), 0, 2), c[1].integers());
  return {Cast(Op("ortt::Fold", {Transpose(blocks, {0, 3, 1, 2}), c.builder->Integers(shape)},
                  c.attributes.With("kernel_shape", c[2].integers())),
               c[0].dtype())};
}

Values CausalConvWithState(const Call& c) {
  const Dims x = c[0].shape();
  ORTT_CHECK(x.size() == 3 && c[1].rank() == 3, "the input and the weights must have three axes");
  const int64_t dilation = c.attributes.Int("dilation", 1);
  const int64_t history = Product(Dims{c[1].shape()[2] - 1, dilation});
  const Dims state = {x[0], x[1], history};
  if (c[3]) CheckShape("past_state", c[3], state);
  const Value samples = Concat({c[3] ? c[3] : Filled(c[0], state, 0), c[0]}, 2);
  Value y = Product(x) == 0 ? c[0]
                            : Op("Conv", {samples, c[1], c[2]},
                                 {{"group", x[1]}, {"dilations", Dims{dilation}}});
  if (Choice(c, "activation", {"none", "silu", "swish"}) != "none") y = y * Sigmoid(y);
  return {y, Slice(samples, 2, x[2], INT64_MAX)};
}

}  // namespace

void DefineConvolution(Registry& registry) {
  DefineConv(registry);
  DefinePatches(registry);
  registry.Add(
      {.name = "ConvTranspose", .lower = ConvTranspose, .gradient = ConvTransposeGradient});
  registry.Add(LinearComposite("Col2Im", Col2Im, {1, 2}));
  registry.Add(Composite("CausalConvWithState", CausalConvWithState));
}

}  // namespace ortt
