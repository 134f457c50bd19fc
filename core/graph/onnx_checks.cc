#include "core/graph/onnx_checks.h"

#include <onnx/checker.h>
#include <onnx/defs/schema.h>

#include <algorithm>

#include "core/base/limits.h"
#include "onnx_schemas/corrections.h"
#include "onnx_schemas/schemas.h"

namespace ortt {
namespace {

void CheckAgainstOurSchema(const onnx::NodeProto& node, const Schema& schema) {
  const auto check_count = [](std::string_view what, int count, const auto& parameters) {
    const auto required = std::ranges::count(parameters, Arity::kOne, &Parameter::arity);
    const bool variadic = !parameters.empty() && parameters.back().arity == Arity::kVariadic;
    ORTT_CHECK(count >= required && (variadic || count <= std::ssize(parameters)),
               "it cannot have {} {}", count, what);
  };
  check_count("inputs", node.input_size(), schema.inputs);
  check_count("outputs", node.output_size(), schema.outputs);
  for (const AttributeSchema& expected : schema.attributes) {
    const auto given = std::ranges::find_if(
        node.attribute(), [&](const auto& a) { return a.name() == expected.name; });
    const bool fits = given == node.attribute().end()
                          ? !expected.required
                          : given->type() == static_cast<int>(expected.type);
    ORTT_CHECK(fits, "the attribute '{}' is missing or has the wrong type", expected.name);
  }
}

void CheckAgainstOnnxSchema(const onnx::NodeProto& node, int opset) {
  opset = OpsetToCheck(node.op_type(), opset);
  const onnx::OpSchema* schema = onnx::OpSchemaRegistry::Schema(node.op_type(), opset);
  if (!schema) {  // Some exporters use an operator before its first opset.
    const onnx::OpSchema* newest = onnx::OpSchemaRegistry::Schema(node.op_type());
    const int count = node.input_size();
    ORTT_CHECK(!newest || (count >= newest->min_input() && count <= newest->max_input()),
               "it cannot have {} inputs", count);
    return;
  }
  if (std::ranges::count(kAdditions, node.op_type(), &Addition::op) == 0)
    return schema->Verify(node);
  onnx::NodeProto known = node;
  known.clear_attribute();
  for (const auto& attribute : node.attribute()) {
    const bool is_new = std::ranges::any_of(kAdditions, [&](const Addition& added) {
      return added.opset <= opset && added.op == node.op_type() &&
             added.attribute == attribute.name();
    });
    if (!is_new) *known.add_attribute() = attribute;
  }
  if (HasAddedOutput(node.op_type(), opset, node.output_size())) {
    known.mutable_output()->RemoveLast();
  }
  schema->Verify(known);
}

}  // namespace

void CheckAgainstSchema(const onnx::NodeProto& node, int opset) {
  ORTT_CHECK(node.op_type().find(':') == std::string::npos,
             "an operator's name cannot have a colon");
  ORTT_CHECK(node.domain() != "internal", "the domain 'internal' is not for files");
  ORTT_CHECK(node.attribute_size() <= limits::kAttributes, "it has over {} attributes",
             limits::kAttributes);
  if (node.domain() == kDomain) {
    if (const Schema* ours = FindSchema(node.op_type())) CheckAgainstOurSchema(node, *ours);
  } else if (IsOnnxDomain(node.domain())) {
    try {
      CheckAgainstOnnxSchema(node, opset);
    } catch (const onnx::checker::ValidationError& error) {
      Fail("{}", error.what());
    }
  }
}

}  // namespace ortt
