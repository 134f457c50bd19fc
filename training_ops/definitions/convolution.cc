// Convolution and pooling. A convolution that no provider takes becomes a product over its patches.
#include <algorithm>

#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/formulas.h"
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

Value Transposed(Value matrices) { return Transpose(matrices, {0, 2, 1}); }

// The bias is a separate addition, which fuses with whatever follows.
Values SplitOffBias(const Call& c) {
  if (!c[2]) return {};
  Dims per_channel(c[0].rank() - 1, 1);
  per_channel[0] = c[1].shape()[0];
  return {Op("Conv", {c[0], c[1]}, c.attributes) + Reshape(c[2], per_channel)};
}

Values ConvGradient(G g) {
  Builder& b = *g.builder;
  const Value rank = Reshape(ShapeOf(ShapeOf(g.y)), Dims{});
  const Value space = Op("Range", {ScalarLike(rank, 2), rank, ScalarLike(rank, 1)});
  const Value all_but_channels = Op("Concat", {b.Integers({0}), space}, {{"axis", 0}});
  const Value db = Op("ReduceSum", {g.dy, all_but_channels}, {{"keepdims", 0}});
  const Value dw = Op("ortt::ConvGradWeight", {g.dy, g[0], ShapeOf(g[1])}, g.attributes);
  return {Op("ortt::ConvGradInput", {g.dy, g[1], ShapeOf(g[0])}, g.attributes), dw, db};
}

Shapes ConvGradShapes(const Call& c) {
  CheckSameType({c[0], c[1]});
  CheckShape("the output's gradient", c[0], Convolution(c).y);
  return {c[2].integers()};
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
        return {m.ToY(MatMul(m.Patches(c[0]), Transposed(m.Weights(c[1]))))};
      },
      .gradient = ConvGradient,
  });
  registry.Add({
      .name = "ortt::ConvGradInput",
      .shapes = ConvGradShapes,
      .size_inputs = {2},
      .lower = [](const Call& c) -> Values {
        const Matrices m(c);
        return {m.ToX(MatMul(m.Outputs(c[0]), m.Weights(c[1])))};
      },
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
        return {m.ToW(MatMul(Transposed(m.Outputs(c[0])), m.Patches(c[1])))};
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
  });
}

Dims PooledShape(const Call& c, Value x) {
  const Window window(c.attributes, x.shape());
  return window.OutputShape(window.channels);
}

}  // namespace

void DefineConvolution(Registry& registry) {
  DefineConv(registry);
  DefinePatches(registry);
  registry.Add({
      .name = "MaxPool",
      .type = [](const Call& c, int output) { return output == 0 ? c[0].dtype() : DType::kInt64; },
      .shapes = [](const Call& c) -> Shapes {
        if (c.output_count > 1)
          Fail<ErrorKind::kUnsupported>("the output Indices is not supported");
        return {PooledShape(c, c[0])};
      },
      .gradient =
          [](G g) {
            return Values{Op("ortt::MaxPoolGrad", {g.dy, g.x}, g.attributes)};
          },
  });
  registry.Add({
      .name = "ortt::MaxPoolGrad",
      .shapes = [](const Call& c) -> Shapes {
        CheckSameType(c.inputs);
        CheckShape("dy", c[0], PooledShape(c, c[1]));
        return {c[1].shape()};
      },
  });
}

}  // namespace ortt
