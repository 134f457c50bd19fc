// Each rewrite that planning makes: a graph on which it fires, and near misses that it leaves.
#include "training_ops/passes/passes.h"

#include "test/fixture.h"
#include "training_ops/passes/fuse_elementwise.h"

namespace ortt {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::Not;

class Passes : public GraphTest {
 protected:
  // The steps of the only node, a fused one, that computes `result` from two vectors.
  std::vector<std::string> Steps(Value result) {
    Return({result});
    Graph graph = Specialize(graph_, Tensors{Floats({4}), Floats({4})}, target());
    OptimizeFor({.has_merged_steps = true}, graph, registry());
    EXPECT_THAT(Operators(graph), ElementsAre(kFusedElementwise));
    return Operators(*graph.nodes[0].attributes.Get<Subgraph>("body"));
  }
};

TEST_F(Passes, StepsMergeUnlessTheFirstIsReadTwice) {
  const Value x = Input("x"), y = Input("y");
  EXPECT_THAT(Steps(x + x * y), ElementsAre("internal::MulAdd"));
  EXPECT_THAT(Steps(x * y * y), ElementsAre("internal::MulMul"));
  EXPECT_THAT(Steps((x - y) * y), ElementsAre("internal::SubMul"));
  EXPECT_THAT(Steps((x + y) * y), ElementsAre("internal::AddMul"));
  EXPECT_THAT(Steps(x + y + y), ElementsAre("internal::AddAdd"));
  EXPECT_THAT(Steps(Min(Max(x, 0), y)), ElementsAre("internal::MaxMin"));
  EXPECT_THAT(Steps(Min(y, Max(x, 0))), ElementsAre("Max", "Min"));
  const Value product = x * y;
  EXPECT_THAT(Steps(product * product), ElementsAre("Mul", "Mul"));
  EXPECT_THAT(Steps(Exp(product) + product), ElementsAre("Mul", "Exp", "Add"));
}

TEST_F(Passes, SelectionsMergeOnlyWithPlusZero) {
  const Value x = Input("x"), y = Input("y");
  EXPECT_THAT(Steps(Where(x <= 1, 0, y)), ElementsAre("internal::DropIfLessOrEqual"));
  EXPECT_THAT(Steps(Where(x < 1, y, 0)), ElementsAre("internal::KeepIfLess"));
  EXPECT_THAT(Steps(Where((x > 1) & (x < 2), y, 0)),
              ElementsAre("internal::KeepIfLess", "internal::KeepIfLess"));
  EXPECT_THAT(Steps(Where(x < 1, y, -0.0)), ElementsAre("Less", "Where"));
}

TEST_F(Passes, ProductsReadHalvesOfOneTypeThatTheDeviceMultiplies) {
  const Value a = Input("a", DType::kBFloat16), b = Input("b", DType::kBFloat16);
  const Value other = Input("other", DType::kFloat16);
  const auto operand_type = [&](Value right, DType fast) {
    Return({MatMul(Widened(a), Transpose(Widened(right), {1, 0}))});
    Tensors inputs;
    for (const Value input : {a, b, other}) inputs.push_back(Tensor::Empty(input.dtype(), {2, 3}));
    Graph graph = Specialize(graph_, inputs, target());
    OptimizeFor({.multiplies_halves = [=](DType dtype) { return dtype == fast; }}, graph,
                registry());
    VerifyOperators(graph, registry());
    return graph.values[graph.nodes.back().inputs[1]].dtype;
  };
  EXPECT_EQ(operand_type(b, DType::kBFloat16), DType::kBFloat16);
  EXPECT_EQ(operand_type(b, DType::kFloat16), DType::kFloat32);
  EXPECT_EQ(operand_type(other, DType::kBFloat16), DType::kFloat32);
}

TEST_F(Passes, RowsScatterIntoTheOtherTermOnlyIfTheScatterAdds) {
  const Value x = Input("x"), rows = Input("rows");
  const auto operators = [&](int accumulate) {
    Return({x + Op("ortt::IndexPut", {Zeros(x, x), builder_.Integers({1, 1}), rows},
                   {{"accumulate", accumulate}})});
    return Operators(Optimized({Floats({4}), Floats({2})}));
  };
  EXPECT_THAT(operators(1), ElementsAre("ortt::IndexPut"));
  EXPECT_THAT(operators(0), ElementsAre("ortt::IndexPut", kFusedElementwise));
}

TEST_F(Passes, FactorLeavesASumOnlyIfAllTermsShareIt) {
  Return({SumToShape(Input("x") * Input("factor"), Dims{2, 1})});
  const auto operators = [&](const Dims& factor) {
    return Operators(Specialize(graph_, Tensors{Floats({2, 3}), Floats(factor)}, target()));
  };
  EXPECT_THAT(operators({2, 1}), ElementsAre("ortt::SumToShape", "Mul"));
  EXPECT_THAT(operators({3}), ElementsAre("Mul", "ortt::SumToShape"));
}

TEST_F(Passes, NoMatchReachesBackPastAHostNode) {
  const Value x = Input("x");
  const Value root = Sqrt(Reduce("ReduceMean", x * x, builder_.Integers({-1})) + 1e-5);
  const Graph before_the_division = graph_;
  Return({x / root});
  Recognize(graph_, registry(), {});
  EXPECT_THAT(Operators(graph_), Not(Contains("Div")));

  graph_ = before_the_division;
  Ops(2, "ortt::PythonOp", {x}, {{"output_tensor_types", Dims{1}}});
  Return({x / root});
  Recognize(graph_, registry(), {});
  EXPECT_THAT(Operators(graph_), Contains("Div"));
}

TEST_F(Passes, NothingIsRecognizedOnceAGradientIsReplaced) {
  const Value x = Input("x");
  Return({x / Sqrt(Reduce("ReduceMean", x * x, builder_.Integers({-1})) + 1e-5)});
  environment_.registry->SetGradient("Sqrt", [](const Backward& g) { return Values{g.dy}; });
  Recognize(graph_, registry(), {x.id()});
  EXPECT_THAT(Operators(graph_), Contains("Sqrt"));
}

TEST_F(Passes, VerifierNamesTheFaultyNode) {
  const Value x = Input("x");
  Return({MatMul(x, x)});
  const Graph good = Specialize(graph_, Tensors{Floats({2, 2})}, target());
  const auto expect_refusal = [&](const std::function<void(Graph&)>& spoil, const char* part) {
    Graph graph = good;
    spoil(graph);
    ExpectError([&] { VerifyOperators(graph, registry()); }, part);
  };
  expect_refusal([](Graph& g) { g.nodes[0].op = "MulAdd"; }, "MulAdd is not supported");
  expect_refusal([](Graph& g) { g.nodes[0].inputs.push_back(0); }, "must have 2 inputs");
  expect_refusal([](Graph& g) { g.values[g.outputs[0]].shape = Dims{4}; }, "shape [2, 2]");
  expect_refusal([](Graph& g) { g.values[g.outputs[0]].dtype = DType::kBool; }, "be float32");
}

}  // namespace
}  // namespace ortt
