#include "api/training_step.h"
#include "core/graph/onnx_io.h"
#include "test/fixture.h"

namespace ortt {
namespace {

using testing::ElementsAre;
using testing::UnorderedElementsAre;

class Autodiff : public GraphTest {
 protected:
  TrainingGraphs Split(const Values& wrt) const {
    TrainingGraphs graphs = SplitTraining(graph_, registry(), IdsOf(wrt));
    Verify(graphs.forward);
    for (const BackwardStage& stage : graphs.stages) Verify(stage.graph);
    return graphs;
  }

  Value Named(const std::string& name, Value value) {
    graph_.values[value.id()].name = name;
    return value;
  }

  static std::vector<std::string> SavedTensors(const BackwardStage& stage) {
    std::vector<std::string> names;
    for (size_t index = stage.results.size(); index < stage.graph.inputs.size(); ++index) {
      const ValueInfo& info = stage.graph.values[stage.graph.inputs[index]];
      if (!info.holds_sizes) names.push_back(info.name);
    }
    return names;
  }
};

TEST_F(Autodiff, ForwardGivesWhatBackwardTakes) {
  const Value x = Input("x");
  Return({Named("y", MatMul(Unary("Relu", x), Input("w")))});
  const auto step = TrainingStep::Load(SaveOnnx(graph_), {"x", "w"}, environment_);

  const auto pass = step->Forward({Floats({1, 2}, {3, -1}), Floats({2, 1}, {5, 7})}, {});
  EXPECT_THAT(Elements(pass.outputs().at(0)), ElementsAre(15));
  const Tensors gradients = TrainingStep::Backward(pass, {Floats({1, 1}, {2})}, {});
  EXPECT_THAT(Elements(gradients.at(0)), ElementsAre(10, 0));
  EXPECT_THAT(Elements(gradients.at(1)), ElementsAre(6, 0));
}

TEST_F(Autodiff, FrozenWeightSavesNoActivationAndViewsAreRepeated) {
  const Value x = Input("x");
  Return({MatMul(Named("h", x + x), Transpose(Input("frozen"), {1, 0}))});
  EXPECT_THAT(SavedTensors(Split({x}).stages.at(0)), ElementsAre("frozen"));
}

TEST_F(Autodiff, ElementwiseResultsAreRecomputedFromWhatIsSavedAnyway) {
  const Value w = Input("w");
  const Value h = Named("h", MatMul(Input("x"), w));
  Return({MatMul(h * Unary("Sigmoid", h), w)});
  EXPECT_THAT(SavedTensors(Split({w}).stages.at(0)), UnorderedElementsAre("x", "w", "h"));
}

TEST_F(Autodiff, OutputsWithASharedTrunkGetThreeStagesAndALink) {
  const Value x = Input("x");
  const Value trunk = Exp(x);
  Return({Unary("Sin", trunk), Unary("Cos", trunk)});
  const TrainingGraphs graphs = Split({x});
  ASSERT_EQ(graphs.stages.size(), 3);
  EXPECT_THAT(graphs.link_types, ElementsAre(DType::kFloat32));
  EXPECT_THAT(graphs.stages[0].sources, ElementsAre(Slot{Slot::kInput, 0}));
  EXPECT_EQ(graphs.stages[0].results, graphs.stages[1].sources);
  EXPECT_EQ(graphs.stages[0].results, graphs.stages[2].sources);
}

TEST_F(Autodiff, AbsentGradientMakesItsDependantsAbsent) {
  const Value first = Input("first");
  const Value second = Input("second");
  Return({Op("ortt::Accumulate", {first * 2, second * 3}), -second});
  const Tensors outputs = Compile(graph_).Run({Floats({1}), Tensor()}, {});
  EXPECT_THAT(Elements(outputs[0]), ElementsAre(2));
  EXPECT_FALSE(outputs[1]);
}

TEST_F(Autodiff, TruncatedModelIsAnErrorAtEveryLength) {
  Return({Named("y", Input("x") * 2)});
  const std::string model = SaveOnnx(graph_);
  // The opset import comes last, and a model without one takes the default.
  for (size_t length = 0; length + 8 < model.size(); ++length) {
    EXPECT_THROW(LoadOnnx(model.substr(0, length)), Error) << length;
  }
  EXPECT_THAT(Operators(LoadOnnx(model).graph), ElementsAre("Mul"));
}

}  // namespace
}  // namespace ortt
