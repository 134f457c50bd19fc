#include "training_ops/gpu/primitives.h"

#include "training_ops/definitions/primitives.h"
#include "training_ops/gpu/dialect.h"

namespace ortt::gpu {
namespace {

// As on the CPU, a float outside the range of an integer type becomes the lowest integer.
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

// Between integer types of one width, an ordinary cast already keeps the bits.
std::string BitCast(const std::string& x, DType from, DType to) {
  if (from == DType::kFloat64 || to == DType::kFloat64) return "";
  if (from == DType::kFloat32) return Format("BitsOf({})", x);
  return to == DType::kFloat32 ? Format("FloatOf((u32){})", x) : x;
}

// Format passes its arguments as const, and fmt then ignores their names.
std::string Substitute(std::string_view pattern, auto... named) {
  return FormatArguments(pattern, fmt::make_format_args(named...));
}

std::string Apply(const std::string& op, const Attributes& attributes, DType dtype,
                  const std::vector<std::string>& x) {
  if (op == "Where") return Format("{} != 0 ? {} : {}", x[0], x[1], x[2]);
  const Primitive* primitive = FindPrimitive(op, attributes);
  if (!primitive) return "";
  const std::string_view type = TypeName(dtype);
  const std::string is_minus_one = type.starts_with('i') ? x[1] + " == -1" : "false";
  return Substitute(IsFloat(dtype) ? primitive->gpu.floats : primitive->gpu.integers,
                    fmt::arg("a", x[0]), fmt::arg("b", x[1]), fmt::arg("T", type),
                    fmt::arg("U", SizeOf(dtype) == 8 ? "u64" : "u32"),
                    fmt::arg("bits", 8 * SizeOf(dtype)), fmt::arg("b_is_minus_one", is_minus_one));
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

std::string ExpressionOf(const Graph& graph, const Node& node) {
  std::vector<std::string> inputs;
  for (const ValueId value : node.inputs) inputs.push_back(Format("v{}", value));
  return Expression(node.op, node.attributes, graph.values[node.inputs.back()].dtype,
                    graph.values[node.outputs[0]].dtype, inputs);
}

}  // namespace ortt::gpu
