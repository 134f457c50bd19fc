// Operators, gradient rules and host functions of your own.
#pragma once

#include <functional>
#include <variant>

#include "ortt/tensor.h"

namespace ORTT_NAMESPACE {

using Attribute = std::variant<int64_t, float, std::string, std::vector<int64_t>,
                               std::vector<float>, std::vector<std::string>>;
using Attributes = std::map<std::string, Attribute>;

// A tensor of the graph, for use inside the gradient rule that it was given to. The default one is
// an input that is left out, or a gradient that does not exist.
class ORTT_EXPORT Value {
 public:
  explicit operator bool() const { return id_ >= 0; }
  DType dtype() const;

 private:
  friend Access;

  void* graph_ = nullptr;
  int32_t id_ = -1;
};

// Adds a node: an ONNX operator such as "Mul" in its opset 23 form, or "domain::Name".
ORTT_EXPORT Value Op(const std::string& op, const std::vector<Value>& inputs,
                     const Attributes& attributes = {});
ORTT_EXPORT std::vector<Value> Ops(int output_count, const std::string& op,
                                   const std::vector<Value>& inputs,
                                   const Attributes& attributes = {});

// These add a constant to the graph that `beside` belongs to. Scalar gives it the type of `beside`.
ORTT_EXPORT Value Constant(Value beside, const Tensor& tensor);
ORTT_EXPORT Value Scalar(Value beside, double number);

inline Value operator+(Value a, Value b) { return Op("Add", {a, b}); }
inline Value operator-(Value a, Value b) { return Op("Sub", {a, b}); }
inline Value operator*(Value a, Value b) { return Op("Mul", {a, b}); }
inline Value operator/(Value a, Value b) { return Op("Div", {a, b}); }
inline Value operator*(double a, Value b) { return Scalar(b, a) * b; }
inline Value operator-(Value x) { return Op("Neg", {x}); }

// A node, as a gradient rule sees it.
struct Backward {
  std::vector<Value> inputs;
  std::vector<Value> outputs;
  std::vector<Value> gradients;  // Of the outputs. At least one exists.
  Attributes attributes;
};

// Returns a gradient for each input, of that input's shape. A missing one is an error if needed.
using GradientRule = std::function<std::vector<Value>(const Backward&)>;

struct Operator {
  // It may be called from several threads at once, and must give equal results for equal inputs.
  std::function<std::vector<Tensor>(const std::vector<Tensor>& inputs, const Attributes&)> kernel;
  // By default, each output has the type of the first input.
  std::vector<DType> output_types;
};

// Stands in for the torch.autograd.Function behind a PythonOp node.
struct HostFunction {
  struct Call {
    std::vector<Tensor> inputs;          // The tensor arguments.
    std::vector<std::string> constants;  // The other arguments, as Python literals.
    std::vector<Tensor> outputs;         // Known to backward only.
  };

  std::function<std::vector<Tensor>(const Call&)> forward;
  // Returns a gradient, or no tensor, for each tensor argument.
  std::function<std::vector<Tensor>(const Call&, const std::vector<Tensor>& gradients)> backward;
};

// What a model may use besides the built-in operators.
struct Extensions {
  // By "domain::Name".
  std::map<std::string, Operator> operators;
  // Rules for the operators above, or replacements for built-in rules.
  std::map<std::string, GradientRule> gradients;
  // By the Function's name, with or without its module.
  std::map<std::string, HostFunction> functions;
};

}  // namespace ORTT_NAMESPACE
