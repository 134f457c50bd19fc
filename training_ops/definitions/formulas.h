// The notation in which operator definitions are written.
#pragma once

#include "core/graph/registry.h"

namespace ortt {

// A value, or a number that takes the type of the value beside it.
class Operand {
 public:
  Operand(Value value) : value_(value) {}      // NOLINT(google-explicit-constructor)
  Operand(double number) : number_(number) {}  // NOLINT(google-explicit-constructor)

  Value Beside(const Operand& other) const {
    return number_ ? ScalarLike(other.value_, *number_) : value_;
  }

 private:
  Value value_;
  std::optional<double> number_;
};

Value Unary(const char* op, Value x);
Value Binary(const char* op, Operand a, Operand b);

inline Value operator+(Operand a, Operand b) { return Binary("Add", a, b); }
inline Value operator-(Operand a, Operand b) { return Binary("Sub", a, b); }
inline Value operator*(Operand a, Operand b) { return Binary("Mul", a, b); }
inline Value operator/(Operand a, Operand b) { return Binary("Div", a, b); }
inline Value operator<(Operand a, Operand b) { return Binary("Less", a, b); }
inline Value operator>(Operand a, Operand b) { return b < a; }
inline Value operator<=(Operand a, Operand b) { return Binary("LessOrEqual", a, b); }
inline Value operator>=(Operand a, Operand b) { return b <= a; }
inline Value operator&(Value a, Value b) { return Binary("And", a, b); }
inline Value operator|(Value a, Value b) { return Binary("Or", a, b); }
inline Value operator-(Value x) { return Unary("Neg", x); }
inline Value Equal(Operand a, Operand b) { return Binary("Equal", a, b); }
inline Value Exp(Value x) { return Unary("Exp", x); }
inline Value ShapeOf(Value x) { return Unary("Shape", x); }

Value Where(Value condition, Operand yes, Operand no);
Value Cast(Value x, DType dtype);
Value Reshape(Value x, Value shape);
Value Reshape(Value x, const Dims& shape);
Value Transpose(Value x, const Dims& order);
Value Expand(Value x, Value shape);
Value SumToShape(Value x, const Dims& shape);
Value Sum(Value x, const Dims& axes, bool keep_axes);
Value Slice(Value x, int64_t axis, int64_t start, int64_t end);
Value MatMul(Value a, Value b);

// Zeros of the type of `gradient` and the shape of `like`.
Value Zeros(Value gradient, Value like);

// The scalar that `x` is known to be, if it is a constant with one element.
std::optional<double> KnownScalar(Value x);

// Pieces of operator definitions.
using Shapes = std::vector<Dims>;

Shapes SameShape(const Call& call);
void CheckSameType(const Values& values);
void CheckShape(const char* role, Value x, const Dims& expected);
void CheckIndexType(Value indices);

inline auto AlwaysType(DType dtype) {
  return [dtype](const Call&, int) { return dtype; };
}

// For OpDef::passes: only the first `inputs` inputs and `outputs` outputs carry gradients.
inline auto Leading(int inputs, int outputs = 1) {
  return [=](const Call&, int input, int output) { return input < inputs && output < outputs; };
}

// An element-wise operator whose `arity` inputs and one output have one type.
OpDef Elementwise(std::string name, size_t arity, GradientRule gradient = nullptr);

}  // namespace ortt
