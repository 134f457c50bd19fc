#include "core/passes/verify.h"

namespace ortt {
namespace {

void VerifyOutputs(const Call& call, const OpDef& def, const Values& outputs, bool is_fused) {
  const auto has_shape = [&](Value value) {
    return !value || call.builder->graph().values[value.id()].shape.has_value();
  };
  // In the body of a fused node, a sum has no input for its shape.
  const bool has_sizes =
      is_fused ? def.size_inputs.empty() : std::ranges::all_of(def.size_inputs, [&](int index) {
        return !call[index] || call[index].constant();
      });
  const bool checks_shapes = def.shapes && has_sizes && has_shape(outputs[0]) &&
                             std::ranges::all_of(call.inputs, has_shape);
  const std::vector<Dims> shapes = checks_shapes ? def.shapes(call) : std::vector<Dims>();
  for (int index = 0; index < std::ssize(outputs); ++index) {
    const DType dtype = def.OutputType(call, index);
    ORTT_CHECK(outputs[index].dtype() == dtype, "output {} must be {}", index, Name(dtype));
    ORTT_CHECK(!checks_shapes || outputs[index].shape() == shapes.at(index),
               "output {} must have the shape {}", index, ToString(shapes[index]));
  }
}

void VerifyNodes(const Graph& graph, const Registry& registry, bool is_fused) {
  Verify(graph);
  Graph values_only{.values = graph.values};
  Builder builder(registry, values_only);
  for (const Node& node : graph.nodes) {
    Values outputs;
    for (const ValueId value : node.outputs) outputs.push_back(builder.Get(value));
    try {
      const OpDef& def = registry.Get(node.op);
      if (!node.attributes.Flag(kIsAdapted))
        VerifyOutputs(builder.CallOf(node), def, outputs, is_fused);
      for (const auto& [name, body] : node.attributes.Bodies())
        VerifyNodes(*body, registry, def.elementwise);
    } catch (const Error& error) {
      throw error.At(Describe(graph, node));
    }
  }
}

}  // namespace

void VerifyOperators(const Graph& graph, const Registry& registry) {
  VerifyNodes(graph, registry, /*is_fused=*/false);
}

}  // namespace ortt
