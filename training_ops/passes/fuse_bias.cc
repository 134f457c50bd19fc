#include "training_ops/passes/fuse_bias.h"

namespace ortt {

void FuseBias(Graph& graph) {
  const std::vector<int> producers = graph.Producers();
  const std::vector<int> uses = graph.UseCounts();
  for (Node& node : graph.nodes) {
    if (node.op != "Add" || graph.values[node.outputs[0]].dtype != DType::kFloat32) continue;
    for (const int side : {0, 1}) {
      const ValueId product = node.inputs[side];
      const ValueId bias = node.inputs[1 - side];
      if (producers[product] < 0 || uses[product] != 1) continue;
      const Node& matmul = graph.nodes[producers[product]];
      if (matmul.op != "MatMul" || matmul.inputs.size() != 2) continue;
      if (graph.shape(bias) != Dims{graph.shape(product).back()}) continue;
      node = {"MatMul", {matmul.inputs[0], matmul.inputs[1], bias}, node.outputs, {}, matmul.name};
      break;
    }
  }
}

}  // namespace ortt
