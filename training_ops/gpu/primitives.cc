#include "training_ops/gpu/primitives.h"

#include <map>

#include "training_ops/gpu/dialect.h"

namespace ortt::gpu {
namespace {

// In a formula, {0} to {2} are the inputs and {3} their type. For integers, {4} is an unsigned type
// in which overflow wraps, {5} the width in bits, and {6} whether the divisor is -1, which can
// trap.
struct Formula {
  std::string_view floats;
  std::string_view integers = floats;
};

const std::map<std::string, Formula>& Formulas() {
  static const std::map<std::string, Formula> formulas = {
      {"Add", {"{0} + {1}", "({4}){0} + ({4}){1}"}},
      {"Sub", {"{0} - {1}", "({4}){0} - ({4}){1}"}},
      {"Mul", {"{0} * {1}", "({4}){0} * ({4}){1}"}},
      {"Div", {"{0} / {1}", "{1} == 0 ? 0 : {6} ? ({3})(0 - ({4}){0}) : {0} / {1}"}},
      {"Mod with the dividend's sign", {"fmod({0}, {1})", "{1} == 0 || {6} ? 0 : {0} % {1}"}},
      {"Mod",
       {"fmod({0}, {1}) == 0 ? copysign(({3})0, {1}) : fmod({0}, {1}) + (({0} < 0) != ({1} < 0) ? "
        "{1} : 0)",
        "{1} == 0 || {6} || {0} % {1} == 0 ? 0 : {0} % {1} + (({0} < 0) != ({1} < 0) ? {1} : 0)"}},
      {"Pow",
       {"pow({0}, {1})", "{1} < 0 && {0} != 1 && {0} != ({3})-1 ? 0 : IntegerPower({0}, {1})"}},
      {"Max", {"LARGER({0}, {1})"}},
      {"Min", {"SMALLER({0}, {1})"}},
      {"Neg", {"-{0}", "0 - ({4}){0}"}},
      {"Abs", {"fabs({0})", "{0} < 0 ? 0 - ({4}){0} : ({4}){0}"}},
      {"Sign", {"(i32)({0} > 0) - (i32)({0} < 0)"}},
      {"Floor", {"floor({0})"}},
      {"Ceil", {"ceil({0})"}},
      {"Round", {"rint({0})"}},
      {"Sqrt", {"sqrt({0})"}},
      {"Reciprocal", {"1 / {0}"}},
      {"Exp", {"exp({0})"}},
      {"Log", {"log({0})"}},
      {"ortt::Expm1", {"expm1({0})"}},
      {"ortt::Log1p", {"log1p({0})"}},
      {"Sin", {"sin({0})"}},
      {"Cos", {"cos({0})"}},
      {"Tan", {"tan({0})"}},
      {"Asin", {"asin({0})"}},
      {"Acos", {"acos({0})"}},
      {"Atan", {"atan({0})"}},
      {"Sinh", {"sinh({0})"}},
      {"Cosh", {"cosh({0})"}},
      {"Asinh", {"asinh({0})"}},
      {"Acosh", {"acosh({0})"}},
      {"Atanh", {"atanh({0})"}},
      {"Tanh", {"tanh({0})"}},
      {"Sigmoid", {"1 / (1 + exp(-{0}))"}},
      {"Erf", {"erf({0})"}},
      {"IsNaN", {"{0} != {0}"}},
      {"Equal", {"{0} == {1}"}},
      {"Less", {"{0} < {1}"}},
      {"LessOrEqual", {"{0} <= {1}"}},
      {"And", {"{0} & {1}"}},
      {"Or", {"{0} | {1}"}},
      {"Xor", {"{0} != {1}"}},
      {"Not", {"{0} == 0"}},
      {"BitwiseAnd", {"{0} & {1}"}},
      {"BitwiseOr", {"{0} | {1}"}},
      {"BitwiseXor", {"{0} ^ {1}"}},
      {"BitwiseNot", {"~{0}"}},
      {"BitShift LEFT", {"(u64){1} < {5} ? ({4}){0} << {1} : 0"}},
      {"BitShift RIGHT", {"(u64){1} < {5} ? {0} >> {1} : {0} < 0 ? ({3})-1 : 0"}},
      {"Where", {"{0} != 0 ? {1} : {2}"}},
  };
  return formulas;
}

// A float that an integer cannot hold becomes the lowest one.
std::string Cast(const std::string& x, DType from, DType to) {
  if (IsHalf(from)) return Format("From_{}({})", Name(from), x);
  if (IsHalf(to)) return from == DType::kFloat32 ? Format("To_{}({})", Name(to), x) : "";
  if (!IsFloat(from) || IsFloat(to) || to == DType::kBool) return x;
  const std::string limit = to == DType::kInt32 ? "2147483648.0f" : "9223372036854775808.0f";
  const std::string via = to == DType::kInt32 ? "i32" : "i64";
  std::string narrowed = Format("({2})({0} >= -{1} && {0} < {1} ? {0} : -{1})", x, limit, via);
  if (to != DType::kUInt64) return narrowed;
  return Format("{0} >= 0 && {0} < 2 * {1} ? (u64){0} : (u64){2}", x, limit, narrowed);
}

// Between integers, the bits are those of a cast.
std::string BitCast(const std::string& x, DType from, DType to) {
  if (from == DType::kFloat64 || to == DType::kFloat64) return "";
  if (from == DType::kFloat32) return Format("BitsOf({})", x);
  return to == DType::kFloat32 ? Format("FloatOf((u32){})", x) : x;
}

std::string Apply(std::string op, const Attributes& attributes, DType dtype,
                  const std::vector<std::string>& x) {
  if (op == "Mod" && attributes.Flag("fmod")) op = "Mod with the dividend's sign";
  if (op == "BitShift") op += " " + attributes.Text("direction", "");
  const auto formula = Formulas().find(op);
  if (formula == Formulas().end()) return "";
  const std::string_view type = TypeName(dtype);
  const std::string_view wrapping = SizeOf(dtype) == 8 ? "u64" : "u32";
  const int64_t width = 8 * SizeOf(dtype);
  const std::string traps = type.starts_with('i') ? x[1] + " == -1" : "false";
  return FormatArguments(IsFloat(dtype) ? formula->second.floats : formula->second.integers,
                         fmt::make_format_args(x[0], x[1], x[2], type, wrapping, width, traps));
}

}  // namespace

std::string Expression(const std::string& op, const Attributes& attributes, DType input,
                       DType output, std::vector<std::string> inputs) {
  // torch takes any byte but 0 as true.
  for (std::string& x : inputs) x = input == DType::kBool ? Format("(({}) != 0)", x) : x;
  inputs.resize(3);
  const std::string value = op == "Cast"      ? Cast(inputs[0], input, output)
                            : op == "BitCast" ? BitCast(inputs[0], input, output)
                                              : Apply(op, attributes, input, inputs);
  if (value.empty()) return "";
  if (output == DType::kBool) return Format("(u8)(({}) != 0)", value);
  return Format("({})({})", TypeName(output), value);
}

}  // namespace ortt::gpu
