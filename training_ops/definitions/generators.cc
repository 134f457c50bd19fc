// Operators that make tensors out of sizes, and run-time assertions.
#include <cmath>

#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/formulas.h"

namespace ortt {
namespace {

Values ConstantOf(const Call& c) {
  const Attributes& a = c.attributes;
  if (a.Has("value_int")) return {c.builder->Integer(a.Get<int64_t>("value_int"))};
  if (a.Has("value_ints")) return {c.builder->Integers(a.Get<Dims>("value_ints"))};
  if (a.Has("value_float"))
    return {c.builder->Scalar(DType::kFloat32, a.Get<float>("value_float"))};
  if (a.Has("value")) return {c.builder->Constant(a.Get<Tensor>("value"))};
  if (!a.Has("value_floats")) {
    Fail<ErrorKind::kUnsupported>("strings and sparse tensors are not supported");
  }
  const auto& values = a.Get<std::vector<float>>("value_floats");
  return {Numbers(*c.builder, DType::kFloat32, {values.begin(), values.end()})};
}

Shapes RangeShapes(const Call& c) {
  CheckSameType(c.inputs);
  const auto scalar = [&](size_t index) {
    const std::optional<double> value = KnownScalar(c[index]);
    ORTT_CHECK(value, "start, limit and delta must be scalars");
    return IsFloat(c[0].dtype()) ? *value : static_cast<long double>(c[index].integers()[0]);
  };
  const auto distance = static_cast<double>(scalar(1) - scalar(0));
  const double count = std::ceil(distance / static_cast<double>(scalar(2)));
  ORTT_CHECK(std::abs(count) < 0x1p56, "the range has no end");
  return {{std::max<int64_t>(static_cast<int64_t>(count), 0)}};
}

}  // namespace

void DefineGenerators(Registry& registry) {
  registry.Add({.name = "Constant", .expand = ConstantOf});
  registry.Add({
      .name = "ConstantOfShape",
      .expand = [](const Call& c) -> Values {
        const Tensor fill = c.attributes.Get("value", Tensor::Scalar(DType::kFloat32, 0));
        return {Expand(Reshape(c.builder->Constant(fill), Dims{}), c[0])};
      },
  });
  registry.Add({
      .name = "Shape",
      .type = AlwaysType(DType::kInt64),
      .lower = [](const Call& c) -> Values {
        const int64_t start = c.attributes.Int("start", 0);
        return {
            c.builder->Integers(SubDims(c[0].shape(), start, c.attributes.Int("end", INT64_MAX)))};
      },
      .reads_shape_only = true,
  });
  registry.Add({.name = "Size", .expand = [](const Call& c) { return Values{Count(c[0])}; }});
  registry.Add({
      .name = "Range",
      .shapes = RangeShapes,
      .size_inputs = {0, 1, 2},
      .gradient = [](const Backward& g) -> Values {
        const Value steps = Cast(Positions(Count(g.y)), g.dy.dtype());
        return {
            Reshape(Total(g.dy), ShapeOf(g[0])), {}, Reshape(Total(g.dy * steps), ShapeOf(g[2]))};
      },
      .passes = [](const Call&, int input, int) { return input != 1; },
  });
  registry.Add({
      .name = "ortt::Assert",
      .shapes = [](const Call& c) -> Shapes {
        ORTT_CHECK(c[0].dtype() == DType::kBool, "the condition must be bool");
        return {{}};
      },
      .simplify = [](const Call& c) -> Values {
        const Tensor* known = c[0].constant();
        if (!known) return {};
        if (known->ToBytes().find('\0') == std::string::npos) return {ScalarLike(c[0], 1)};
        // Fail now with this message, before planning fails on the shapes that it guards.
        const bool is_index = c.attributes.Flag("is_index");
        throw Error(is_index ? ErrorKind::kOutOfRange : ErrorKind::kInvalid,
                    c.attributes.Get<std::string>("message"));
      },
      .portable = [](const Call& c) { return Values{ScalarLike(c[0], 1)}; },
      .has_effects = true,
  });
}

}  // namespace ortt
