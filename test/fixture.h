// A graph under construction, and short ways to make and read tensors.
#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <vector>

#include "api/environment.h"
#include "core/passes/verify.h"
#include "core/runtime/program.h"
#include "core/runtime/specialize.h"
#include "training_ops/definitions/formulas.h"

namespace ortt {

inline Tensor Floats(const Dims& shape, const std::vector<float>& values = {}) {
  Tensor tensor = Tensor::Empty(DType::kFloat32, shape);
  std::fill_n(tensor.data<float>(), tensor.count(), 1);
  std::copy(values.begin(), values.end(), tensor.data<float>());
  return tensor;
}

inline std::vector<float> Elements(const Tensor& tensor) {
  std::vector<float> values(tensor.count());
  tensor.ToBytes().copy(reinterpret_cast<char*>(values.data()), tensor.layout().bytes());
  return values;
}

inline std::vector<std::string> Operators(const Graph& graph) {
  std::vector<std::string> names;
  for (const Node& node : graph.nodes) names.push_back(node.op);
  return names;
}

template <typename Action>
void ExpectError(Action action, const std::string& part) {
  EXPECT_THAT(action, testing::ThrowsMessage<Error>(testing::HasSubstr(part)));
}

class GraphTest : public testing::Test {
 protected:
  Value Input(const std::string& name, DType dtype = DType::kFloat32) {
    graph_.inputs.push_back(graph_.AddValue({name, dtype}));
    return builder_.Get(graph_.inputs.back());
  }

  void Return(const Values& outputs) { graph_.outputs = IdsOf(outputs); }

  const Registry& registry() const { return *environment_.registry; }
  Target target() const { return {registry(), environment_.providers, 2}; }

  Program Compile(const Graph& graph) const {
    return {graph, std::vector(graph.outputs.size(), Ownership::kOwned), environment_.toolchain()};
  }

  Graph Optimized(const Tensors& inputs) const {
    Graph graph = Specialize(graph_, inputs, target());
    VerifyOperators(graph, registry());
    target().device->Optimize(graph, registry());
    VerifyOperators(graph, registry());
    return graph;
  }

  Plan Planned(const Tensors& inputs) const {
    return MakePlan(Optimized(inputs), inputs,
                    std::vector(graph_.outputs.size(), Ownership::kOwned), target());
  }

  Environment environment_ = MakeEnvironment();
  Graph graph_;
  Builder builder_{registry(), graph_};
};

}  // namespace ortt
