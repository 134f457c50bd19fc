#include "core/runtime/partitioner.h"
#include "onnx_schemas/schemas.h"
#include "test/fixture.h"
#include "training_ops/passes/fuse_elementwise.h"

namespace ortt {
namespace {

using testing::ElementsAre;

using Runtime = GraphTest;

TEST_F(Runtime, ShapeArithmeticAndViewsCostNoStep) {
  const Value x = Input("x");
  const Value reversed = Op("Gather", {ShapeOf(x), builder_.Integers({1, 0})});
  Return({Exp(Slice(Transpose(Reshape(x, reversed), {1, 0}), 0, 1, 2))});
  EXPECT_EQ(Planned({Floats({2, 3})}).steps.size(), 1);
}

TEST_F(Runtime, ChainWithBroadcastsAndSumsIsOneNode) {
  const Value x = Input("x");
  const Value centred = x - Input("row");
  const Value total = SumToShape(centred, {3});
  Return({total, SumToShape(centred * centred, {2, 1}), Unary("Relu", centred)});
  const Tensors inputs = {Floats({2, 3}, {1, 2, 3, 4, 5, 6}), Floats({3}, {2, 2, 2})};
  EXPECT_THAT(Operators(Optimized(inputs)), ElementsAre(kFusedElementwise));
  const Tensors outputs = Compile(graph_).Run(inputs, {});
  EXPECT_THAT(Elements(outputs[0]), ElementsAre(1, 3, 5));
  EXPECT_THAT(Elements(outputs[1]), ElementsAre(2, 29));
  EXPECT_THAT(Elements(outputs[2]), ElementsAre(0, 0, 1, 2, 3, 4));
}

TEST_F(Runtime, NothingFusesAcrossItsOwnSum) {
  const Value e = Exp(Input("x"));
  Return({e / SumToShape(e, {1})});
  EXPECT_EQ(Optimized({Floats({4})}).nodes.size(), 2);
}

TEST_F(Runtime, ArenaHoldsOnlyWhatIsAlive) {
  Value h = Input("x");
  const Value w = Input("w");
  for (int layer = 0; layer < 20; ++layer) h = Unary("Tanh", MatMul(h, w));
  Return({h});
  const Tensors inputs = {Floats({65536, 16}), Floats({16, 16})};  // Far above scratch.
  EXPECT_LT(Planned(inputs).arena_bytes, 3 * inputs[0].layout().bytes());
}

TEST_F(Runtime, OutputsNeverShareMemory) {
  const Value x = Input("x");
  const Value y = Exp(x);
  Return({x, y, y, Reshape(y, Dims{2, 1}), ScalarLike(x, 1)});
  const Program program = Compile(graph_);
  Tensors all = {Floats({2})};
  for (int run = 0; run < 2; ++run) {
    for (const Tensor& output : program.Run({all[0]}, {})) all.push_back(output);
  }
  std::set<const void*> addresses;
  for (const Tensor& tensor : all) addresses.insert(tensor.data());
  EXPECT_EQ(addresses.size(), all.size());
}

TEST_F(Runtime, ShapeThatDependsOnDataEndsASegment) {
  const Value x = Input("x");
  const Value count = Op("ReduceSum", {Cast(x > 0, DType::kInt64)});
  Return({Expand(ScalarLike(x, 7), count), Unary("NonZero", x)});
  EXPECT_EQ(Partition(graph_, registry(), environment_.providers).size(), 3);
  const Program program = Compile(graph_);
  EXPECT_THAT(Elements(program.Run({Floats({3}, {1, 0, 2})}, {})[0]), ElementsAre(7, 7));
  EXPECT_THAT(program.Run({Floats({3}, {0, 0, -2})}, {})[1].ToIntegers(), ElementsAre(2));
}

TEST_F(Runtime, KernelErrorNamesItsNode) {
  builder_.set_node_name("lookup");
  Return({Op("Gather", {Input("table"), Input("ids", DType::kInt64)})});
  ExpectError(
      [&] {
        Compile(graph_).Run({Floats({3}), Tensor::Integers(Dims{3})}, {});
      },
      "node 'lookup' (Gather of float32[3], int64[1]): index 3 is out of range");
}

TEST_F(Runtime, HostNodeWithoutAnInterpreterNamesItsFunction) {
  const Attributes attributes = {
      {"func_name", "my.Function"}, {"call_id", 0}, {"output_tensor_types", Dims{1}}};
  Return({Ops(2, "ortt::PythonOp", {Input("x")}, attributes)[1]});
  ExpectError([&] { Compile(graph_).Run({Floats({1})}, {}); },
              "my.Function needs a Python interpreter");
}

TEST_F(Runtime, OurOperatorsAndTheirSchemasMatch) {
  std::set<std::string> defined, described = {kFusedElementwise};
  for (const auto& [name, def] : registry().ops()) {
    if (name.starts_with("ortt::")) defined.insert(name);
  }
  for (const Schema& schema : AllSchemas()) described.insert("ortt::" + std::string(schema.name));
  EXPECT_EQ(defined, described);
}

}  // namespace
}  // namespace ortt
