// Standard forms of the operators of ours whose `lower` needs shapes, or that have only a kernel.
#include <algorithm>
#include <utility>

#include "training_ops/definitions/composite.h"
#include "training_ops/definitions/definitions.h"

namespace ortt {
namespace {

using C = const Call&;

Value Ones(Value count) { return Expand(count.builder().Integers({1}), Flat(count)); }

// With 1s in front, up to `rank` sizes.
Value PaddedShape(Value shape, Value rank) { return Concat({Ones(rank - Count(shape)), shape}, 0); }

Value SummedTo(Value x, Value shape) { return Op("ortt::SumToShape", {x, shape}); }

Values UndoBroadcast(C c) {
  const Value shrinks = Not(Equal(PaddedShape(c[1], Count(ShapeOf(c[0]))), ShapeOf(c[0])));
  return {Reshape(Reduce("ReduceSum", c[0], Flat(Unary("NonZero", shrinks))), c[1])};
}

// The position of each element of a tensor of `shape`, in row-major order.
Value Numbered(Value shape) { return Reshape(Positions(ProductOf(shape)), shape); }

// `x` with `updates` written at the flat positions `places`.
Value Written(Value x, Value places, Value updates, bool adds) {
  return Reshape(Op("ScatterElements", {Flat(x), Flat(places), Flat(updates)},
                    {{"reduction", adds ? "add" : "none"}}),
                 ShapeOf(x));
}

Values SliceScatter(C c) {
  const Value places = Op("Slice", {Numbered(ShapeOf(c[0])), c[2], c[3], c[4], c[5]});
  return {Written(c[0], places, c[1], /*adds=*/false)};
}

// Whole rows are written, once the axis is in front.
Values IndexPut(C c) {
  const int64_t axis = c.attributes.Int("axis", 0);
  const Value outer = ProductOf(Slice(ShapeOf(c[0]), 0, 0, axis));
  const Value inner = ProductOf(Slice(Slice(ShapeOf(c[0]), 0, axis, INT64_MAX), 0, 1, INT64_MAX));
  const auto rows = [&](Value x, Value count) {
    return Transpose(Reshape(x, Concat({outer, count, inner}, 0)), {1, 0, 2});
  };
  const Value indices = Unsqueeze(Flat(Cast(c[1], DType::kInt64)), {1});
  const Value written = Op(
      "ScatterND", {rows(c[0], SizeAlong(c[0], axis)), indices, rows(c[2], SizeAlong(indices, 0))},
      {{"reduction", c.attributes.Flag("accumulate") ? "add" : "none"}});
  return {Reshape(Transpose(written, {1, 0, 2}), ShapeOf(c[0]))};
}

// The operands and the result of a MatMul, with the axes that vectors are given.
struct ProductShapes {
  ProductShapes(Value a_shape, Value b_shape, Value product) {
    a = PaddedShape(a_shape, Max(Count(a_shape), 2));
    b = Concat({b_shape, Ones(Max(2 - Count(b_shape), 0))}, 0);
    const Value lost = Count(a) - Count(a_shape) + Count(b) - Count(b_shape);
    const Value end = Flat(Count(ShapeOf(product)) + lost - 2);
    const Value batch = Op("Slice", {ShapeOf(product), product.builder().Integers({0}), end});
    dy = Reshape(product, Concat({batch, Slice(a, 0, -2, -1), Slice(b, 0, -1, INT64_MAX)}, 0));
  }

  Value a, b, dy;
};

Values MatMulGradA(C c) {
  const ProductShapes m(c[2], ShapeOf(c[1]), c[0]);
  return {Reshape(SummedTo(MatMul(m.dy, SwapLastAxes(Reshape(c[1], m.b))), m.a), c[2])};
}

// For a weight matrix, the batch joins the rows, and its sum becomes part of one product.
Values MatMulGradB(C c) {
  const ProductShapes m(ShapeOf(c[1]), c[2], c[0]);
  const auto as_rows = [&](Value x) {
    const Value shape = ShapeOf(x);
    const Value kept = Flat(Where(Count(m.b) > 2, Count(shape) - 2, 0));
    const Value zero = c.builder->Integers({0});
    const Value rows = ProductOf(Op("Slice", {shape, kept, c.builder->Integers({-1})}));
    return Reshape(x, Concat({Op("Slice", {shape, zero, kept}), rows, SizeAlong(x, -1)}, 0));
  };
  const Value product = MatMul(SwapLastAxes(as_rows(Reshape(c[1], m.a))), as_rows(m.dy));
  return {Reshape(SummedTo(product, m.b), c[2])};
}

// A sliding window's geometry, as lists with an entry for each spatial axis.
struct Geometry {
  Geometry(C c, Value x_shape, Value kernel_shape, Value y_shape)
      : input(Slice(x_shape, 0, 2, INT64_MAX)) {
    const auto list = [&](const char* name, int64_t fallback) {
      return c.attributes.Has(name) ? c.builder->Integers(c.attributes.Get<Dims>(name))
                                    : input * 0 + fallback;
    };
    span = (Slice(y_shape, 0, 2, INT64_MAX) - 1) * list("strides", 1) +
           (kernel_shape - 1) * list("dilations", 1) + 1;
    const Dims pads = c.attributes.Get("pads", Dims());
    before = pads.empty() ? input * 0 : c.builder->Integers(SubDims(pads, 0, std::ssize(pads) / 2));
    if (const std::string mode = c.attributes.Text("auto_pad", ""); mode.starts_with("SAME")) {
      before = (Max(span - input, 0) + (mode == "SAME_UPPER" ? 0 : 1)) / 2;
    }
    for (const char* name : {"strides", "dilations"}) {
      if (c.attributes.Has(name)) steps.Set(name, c.attributes.Get<Dims>(name));
    }
  }

  // From the input to exactly what the windows span, with `sign` 1, or back, with -1.
  Value Fitted(Value x, int sign) const {
    const Value none = x.builder().Integers({0, 0});
    return Op("Pad", {x, Concat({none, before, none, span - input - before}, 0) * sign});
  }

  Value input, span, before;
  Attributes steps;
};

Values ConvGradInput(C c) {
  const Geometry g(c, c[2], Slice(ShapeOf(c[1]), 0, 2, INT64_MAX), ShapeOf(c[0]));
  const Attributes attributes = g.steps.With("group", c.attributes.Int("group", 1));
  return {g.Fitted(Op("ConvTranspose", {c[0], c[1]}, attributes), -1)};
}

// A convolution of the input with the output's gradient, whose batch is the channels.
Values ConvGradWeight(C c) {
  const Geometry g(c, ShapeOf(c[1]), Slice(c[2], 0, 2, INT64_MAX), ShapeOf(c[0]));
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

// Each channel is an image of its own, spread by a kernel of ones.
Value AveragePoolGrad(C pool, Value dy) {
  Builder& b = *pool.builder;
  const Dims kernel = pool.attributes.Get<Dims>("kernel_shape");
  const Value shape = ShapeOf(pool[0]);
  const Geometry g(pool, shape, b.Integers(kernel), ShapeOf(dy));
  const Value ones = Filled(dy, Join(Dims{1, 1}, kernel), 1);
  const Value plane = Expand(ScalarLike(dy, 1), Concat({b.Integers({1, 1}), g.input}, 0));
  const Value inside = Op("Conv", {g.Fitted(plane, 1), ones}, g.steps);
  const Value shares = dy * (Op(pool.op, {plane}, pool.attributes) / Max(inside, 1));
  const Value planes = Concat(
      {ProductOf(Slice(shape, 0, 0, 2)), b.Integers({1}), Slice(ShapeOf(dy), 0, 2, INT64_MAX)}, 0);
  return Reshape(g.Fitted(Op("ConvTranspose", {Reshape(shares, planes), ones}, g.steps), -1),
                 shape);
}

// An operand's gradient is the Einsum that has it as the result, if it takes no diagonal and each
// of its axes meets another tensor.
Value EinsumGrad(Call einsum, Value dy, int64_t operand) {
  std::string text = einsum.attributes.Get<std::string>("equation");
  std::erase(text, ' ');
  const size_t arrow = text.find("->");
  if (arrow == std::string::npos || text.find('.') != std::string::npos) return {};
  ORTT_CHECK(operand >= 0 && operand < std::ssize(einsum.inputs), "there is no input {}", operand);
  size_t start = 0;
  for (int64_t i = 0; i < operand; ++i) start = text.find(',', start) + 1;
  if (start > arrow) return {};
  const std::string own = text.substr(start, text.find_first_of(",-", start) - start);
  const std::string terms =
      text.substr(0, arrow).replace(start, own.size(), text.substr(arrow + 2));
  for (const char label : own) {
    if (std::ranges::count(own, label) > 1 || terms.find(label) == std::string::npos) return {};
  }
  const Value shape = ShapeOf(std::exchange(einsum.inputs.at(operand), dy));
  return SummedTo(Expand(Op("Einsum", einsum.inputs, {{"equation", terms + "->" + own}}), shape),
                  shape);
}

// An operator that only copies elements shows where each came from when it is given their
// positions.
Values Vjp(C c) {
  Call forward = Differentiated(c);
  if (forward.op == "Einsum") {
    Values gradients;
    for (const int64_t operand : c.attributes.Get<Dims>("wrt")) {
      gradients.push_back(EinsumGrad(forward, c[0], operand));
      if (!gradients.back()) return {};
    }
    return gradients;
  }
  if (c.attributes.Get<Dims>("wrt") != Dims{0}) return {};
  if (forward.op == "AveragePool") return {AveragePoolGrad(forward, c[0])};
  const bool is_nearest =
      forward.op == "Resize" && forward.attributes.Text("mode", "nearest") == "nearest" &&
      forward.attributes.Text("coordinate_transformation_mode", "") != "tf_crop_and_resize";
  if (forward.op != "Pad" && forward.op != "GatherND" && !is_nearest) return {};
  const Value x = forward[0];
  forward.inputs[0] = Cast(Numbered(ShapeOf(x)), DType::kInt32);
  if (forward.op == "Pad" && forward[2]) forward.inputs[2] = {};
  return {Written(Zeros(x, x), c.builder->Emit(forward)[0], c[0], /*adds=*/true)};
}

Values PortableUniform(C c) {
  const Value like = Expand(c.builder->Scalar(DType::kFloat32, 0), c[1]);
  return {Op("RandomUniformLike", {like})};
}

Values PortableDropout(C c) {
  const Value kept =
      Op("ortt::Kept", {c[2], ShapeOf(c[0]), c[1]}, {{"stream", c.attributes.Int("stream", 0)}});
  return {c[0] * Where(kept, Cast(1 / (1 - Cast(c[1], DType::kFloat64)), c[0].dtype()), 0)};
}

}  // namespace

void DefinePortableForms(Registry& registry) {
  const auto set = [&](const char* name, Decomposition form) {
    registry.Edit(Format("ortt::{}", name)).portable = std::move(form);
  };
  for (const char* alias : {"Detach", "Clone", "WithGradientOf"}) {
    set(alias, [](C c) { return Values{c[0]}; });
  }
  set("SumToShape", UndoBroadcast);
  set("SliceScatter", SliceScatter);
  set("IndexPut", IndexPut);
  set("MatMulGradA", MatMulGradA);
  set("MatMulGradB", MatMulGradB);
  set("ConvGradInput", ConvGradInput);
  set("ConvGradWeight", ConvGradWeight);
  set("Vjp", Vjp);
  set("Uniform", PortableUniform);
  set("Dropout", PortableDropout);
  set("UnstableTopK", [](C c) {
    const Value k = c[1] ? c[1] : SizeAlong(c[0], c.attributes.Int("axis", -1));
    return Ops(2, "TopK", {c[0], k}, c.attributes);
  });
  set("Occurrences", [](C c) {
    const Values all = Ops(4, "Unique", c.inputs, c.attributes);
    return Values(all.begin() + 1, all.end());
  });
}

}  // namespace ortt
