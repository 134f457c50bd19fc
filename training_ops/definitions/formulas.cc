#include "training_ops/definitions/formulas.h"

namespace ortt {

Value Unary(const char* op, Value x) { return Op(op, {x}); }

Value Binary(const char* op, Operand a, Operand b) { return Op(op, {a.Beside(b), b.Beside(a)}); }

Value Where(Value condition, Operand yes, Operand no) {
  return Op("Where", {condition, yes.Beside(no), no.Beside(yes)});
}

Value Cast(Value x, DType dtype) {
  return x.dtype() == dtype ? x : Op("Cast", {x}, {{"to", static_cast<int64_t>(dtype)}});
}

Value Reshape(Value x, Value shape) { return Op("Reshape", {x, shape}, {{"allowzero", 1}}); }

Value Reshape(Value x, const Dims& shape) { return Reshape(x, x.builder().Integers(shape)); }

Value Transpose(Value x, const Dims& order) { return Op("Transpose", {x}, {{"perm", order}}); }

Value Expand(Value x, Value shape) { return Op("Expand", {x, shape}); }

Value SumToShape(Value x, const Dims& shape) {
  return Op("ortt::SumToShape", {x, x.builder().Integers(shape)});
}

Value Sum(Value x, const Dims& axes, bool keep_axes) {
  return Op("ReduceSum", {x, x.builder().Integers(axes)}, {{"keepdims", keep_axes ? 1 : 0}});
}

Value Slice(Value x, int64_t axis, int64_t start, int64_t end) {
  Builder& builder = x.builder();
  return Op("Slice",
            {x, builder.Integers({start}), builder.Integers({end}), builder.Integers({axis})});
}

Value MatMul(Value a, Value b) { return Op("MatMul", {a, b}); }

Value Zeros(Value gradient, Value like) { return Expand(ScalarLike(gradient, 0), ShapeOf(like)); }

std::optional<double> KnownScalar(Value x) {
  if (!x || !x.constant() || x.constant()->count() != 1) return std::nullopt;
  return x.constant()->ToScalar();
}

Shapes SameShape(const Call& call) { return {call[0].shape()}; }

void CheckSameType(const Values& values) {
  for (const Value& value : values) {
    ORTT_CHECK(!value || value.dtype() == values[0].dtype(),
               "the inputs must have one type, but have {} and {}", Name(values[0].dtype()),
               Name(value.dtype()));
  }
}

void CheckShape(const char* role, Value x, const Dims& expected) {
  ORTT_CHECK(x.shape() == expected, "{} must have the shape {}, but has {}", role,
             ToString(expected), ToString(x.shape()));
}

void CheckIndexType(Value indices) {
  ORTT_CHECK(indices.dtype() == DType::kInt64 || indices.dtype() == DType::kInt32,
             "indices must be int32 or int64, but are {}", Name(indices.dtype()));
}

OpDef Elementwise(std::string name, size_t arity, GradientRule gradient) {
  return {
      .name = std::move(name),
      .since = 7,
      .shapes = [arity](const Call& call) -> Shapes {
        CheckSameType(call.inputs);
        Dims shape;
        for (size_t index = 0; index < arity; ++index) {
          shape = BroadcastShapes(shape, call[index].shape());
        }
        return {shape};
      },
      .gradient = std::move(gradient),
      .elementwise = true,
  };
}

}  // namespace ortt
