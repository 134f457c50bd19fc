#include "core/graph/builder.h"

#include <algorithm>

#include "core/base/limits.h"
#include "core/graph/registry.h"

namespace ortt {

Builder& Value::builder() const {
  ORTT_CHECK(*this, "a required input is missing");
  return *builder_;
}

const ValueInfo& Value::info() const { return builder().graph().values[id_]; }

Dims Value::shape() const {
  ORTT_CHECK(info().shape, "the shape of '{}' is not known before planning", info().name);
  return *info().shape;
}

// A builder numbers values in the order of the nodes that write them.
std::optional<Node> Value::producer() const {
  const std::vector<Node>& nodes = builder().graph().nodes;
  const auto node = std::partition_point(nodes.begin(), nodes.end(), [&](const Node& earlier) {
    return earlier.outputs.back() < id_;
  });
  if (node == nodes.end() || node->outputs.front() > id_) return std::nullopt;
  return *node;
}

Dims Value::integers() const {
  ORTT_CHECK(constant(), "the contents of '{}' are not known when planning", info().name);
  ORTT_CHECK(constant()->count() <= limits::kSizes, "it is given {} sizes, and the limit is {}",
             constant()->count(), limits::kSizes);
  return constant()->ToIntegers();
}

bool Call::IsTyped() const {
  return std::ranges::all_of(inputs, [](Value v) { return !v || v.dtype() != DType::kUnknown; });
}

Values Builder::Emit(const Call& call) {
  ORTT_CHECK(std::ssize(graph_.nodes) < limits::kNodes, "the graph grows to over {} nodes",
             limits::kNodes);
  const OpDef* def = registry_.Find(call.op);
  Values outputs;
  for (int index = 0; index < call.output_count; ++index) {
    const DType dtype = def ? def->OutputType(call, index) : DType::kUnknown;
    outputs.push_back(Get(graph_.AddValue({.dtype = dtype})));
  }
  graph_.nodes.push_back(
      {call.op, IdsOf(call.inputs), IdsOf(outputs), call.attributes, node_name_});
  return outputs;
}

Value Builder::Constant(Tensor tensor) {
  return Get(graph_.AddValue({.constant = std::move(tensor)}));
}

Value Builder::Scalar(DType dtype, double value) { return Constant(Tensor::Scalar(dtype, value)); }

Call Builder::CallOf(const Node& node) {
  Call call{this, node.op, {}, node.attributes, static_cast<int>(node.outputs.size())};
  for (const ValueId value : node.inputs) call.inputs.push_back(Get(value));
  return call;
}

ValueIds IdsOf(const Values& values) {
  ValueIds ids;
  for (const Value& value : values) ids.push_back(value.id());
  return ids;
}

Value Op(std::string op, Values inputs, Attributes attributes) {
  return Ops(1, std::move(op), std::move(inputs), std::move(attributes))[0];
}

Values Ops(int output_count, std::string op, Values inputs, Attributes attributes) {
  const auto present = std::ranges::find_if(inputs, [](Value v) { return !!v; });
  ORTT_CHECK(present != inputs.end(), "{} has no inputs", op);
  Builder& builder = present->builder();
  return builder.Emit(
      {&builder, std::move(op), std::move(inputs), std::move(attributes), output_count});
}

Value ScalarLike(Value like, double scalar) { return like.builder().Scalar(like.dtype(), scalar); }

}  // namespace ortt
