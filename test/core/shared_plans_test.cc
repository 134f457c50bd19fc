#include "core/runtime/repeats.h"
#include "test/fixture.h"

namespace ortt {
namespace {

constexpr int kLayers = 6;

class SharedPlans : public GraphTest {
 protected:
  // A hundred nodes, the last of which picks rows.
  Value Layer(Value x, int number) {
    builder_.set_node_name(Format("layer{}", number));
    const Value weight = Input("weight");
    for (int step = 0; step < 33; ++step) x = Unary("Tanh", MatMul(x, weight)) + x;
    return Op("Gather", {x, Input("rows", DType::kInt64)});
  }

  void Stack() {
    Value x = Input("x");
    for (int number = 0; number < kLayers; ++number) x = Layer(x, number);
    Return({x});
  }

  static Tensors Inputs() {
    Tensors inputs = {Floats({2, 2}, {0.1F, -0.2F, 0.3F, 0.4F})};
    for (int number = 0; number < kLayers; ++number) {
      inputs.push_back(Floats({2, 2}, {0.01F * static_cast<float>(number), 0, 0.02F, -0.03F}));
      inputs.push_back(Tensor::Integers(Dims{1, 0}));
    }
    return inputs;
  }

  std::shared_ptr<const Blueprint> BlueprintOfLayer(int number, double scale) {
    graph_ = {};
    Return({Layer(Input("x") * scale, number)});
    std::vector<std::string> names;
    return pool_.For(graph_, {Ownership::kOwned}, environment_.toolchain(), names);
  }

  BlueprintPool pool_;
};

TEST_F(SharedPlans, LayersHaveOneBodyAndTheResultOfAWholePlan) {
  Stack();
  const std::vector<Repeat> repeats = FindRepeats(graph_, registry());
  EXPECT_GE(repeats.size(), kLayers - 1);
  std::set<Subgraph> bodies;
  for (const Node& node : Specialize(graph_, Inputs(), target(), repeats).nodes) {
    if (node.op == kBlock) bodies.insert(node.attributes.Get<Subgraph>("body"));
  }
  EXPECT_EQ(bodies.size(), 1);
  EXPECT_EQ(Elements(Compile(graph_).Run(Inputs(), {})[0]),
            Elements(Planned(Inputs()).Run(Inputs(), HeapAllocator(), nullptr)[0]));
}

TEST_F(SharedPlans, ErrorsNameTheLayerThatFailed) {
  Stack();
  const Program program = Compile(graph_);
  Tensors inputs = Inputs();
  inputs[2 * 3 + 2] = Tensor::Integers(Dims{1, 7});
  ExpectError([&] { program.Run(inputs, {}); }, "node 'layer3' (");
  inputs[2 * 2 + 1] = Floats({3, 2});
  ExpectError([&] { program.Run(inputs, {}); }, "node 'layer2' (MatMul");
}

TEST_F(SharedPlans, SegmentsShareUnlessMoreThanTheirNamesDiffer) {
  const std::shared_ptr<const Blueprint> first = BlueprintOfLayer(0, 2);
  EXPECT_EQ(BlueprintOfLayer(1, 2), first);
  EXPECT_NE(BlueprintOfLayer(2, 3), first);
}

}  // namespace
}  // namespace ortt
