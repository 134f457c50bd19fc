#include <cmath>
#include <thread>

#include "test/api/models.h"

namespace ortt::v1 {
namespace {

using testing::ElementsAre;
using testing::Key;

// The first output feeds the second, and `idle` reaches only the third.
constexpr const char* kModel = R"(
  g (float[n] x) => (float[n] y, float[n] z, float[n] other)
  <float[2] w = {2, 3}, float[2] idle = {1, 1}> {
    y = Mul(x, w)
    z = Mul(y, y)
    other = Add(x, idle)
  })";

TEST(Session, GivesGradientsOfWeightsAndInputs) {
  Session session(Parse(kModel), {}, {"x"});
  const Session::Pass pass = session.Forward({{"x", Vector({1, 2})}});
  EXPECT_THAT(Elements(pass.outputs().at("z")), ElementsAre(4, 36));
  const TensorMap gradients =
      session.Backward(pass, {{"y", Vector({1, 0})}, {"z", Vector({1, 1})}});
  // dy = [1, 0] + 2 * y = [5, 12]
  EXPECT_THAT(Elements(gradients.at("w")), ElementsAre(5, 24));
  EXPECT_THAT(Elements(gradients.at("x")), ElementsAre(10, 36));
  EXPECT_THAT(Elements(gradients.at("idle")), ElementsAre(0, 0));
}

TEST(Session, AddsWhatSeparateOutputsGiveOneInput) {
  Session session(Parse(kModel), {.trainable = {{"w"}}}, {"x"});
  const TensorMap gradients =
      session.Backward(session.Forward({{"x", Vector({1, 2})}}),
                       {{"y", Vector({1, 1})}, {"other", Vector({10, 20})}});
  EXPECT_THAT(gradients, ElementsAre(Key("w"), Key("x")));
  EXPECT_THAT(Elements(gradients.at("x")), ElementsAre(12, 23));
}

TEST(Session, PendingPassKeepsItsWeightsAndCanBeUsedTwice) {
  Session session(Parse(kModel), {}, {"x"});
  const Session::Pass first = session.Forward({{"x", Vector({1, 2})}});
  session.SetWeights({{"w", Vector({5, 7})}});
  const Session::Pass second = session.Forward({{"x", Vector({1, 2})}});
  const TensorMap seed = {{"y", Vector({1, 1})}};
  EXPECT_THAT(Elements(session.Backward(first, seed).at("x")), ElementsAre(2, 3));
  EXPECT_THAT(Elements(session.Backward(second, seed).at("x")), ElementsAre(5, 7));
  EXPECT_THAT(Elements(session.Backward(first, seed).at("x")), ElementsAre(2, 3));
}

TEST(Session, BackwardUsesTheDropoutMaskOfItsOwnPass) {
  Session session(Parse(R"(g (float[n] x) => (float[n] y) <float r = {0.5}, bool t = {1}> {
                             y = Dropout(x, r, t) })"),
                  {}, {"x"});
  const Tensor ones = Vector(std::vector<float>(200, 1));
  const Session::Pass first = session.Forward({{"x", ones}});
  const Session::Pass second = session.Forward({{"x", ones}});
  EXPECT_NE(Elements(first.outputs().at("y")), Elements(second.outputs().at("y")));
  EXPECT_EQ(Elements(session.Backward(first, {{"y", ones}}).at("x")),
            Elements(first.outputs().at("y")));
  EXPECT_EQ(Elements(session.Predict({{"x", ones}}).at("y")), Elements(ones));
}

TEST(Session, ServesSeveralThreads) {
  Session session(Parse(kModel), {.threads = 1});
  std::vector<std::jthread> threads;
  for (const float x : {1.F, 2.F, 3.F, 4.F}) {
    threads.emplace_back([&session, x] {
      for (int round = 0; round < 50; ++round) {
        const Session::Pass pass = session.Forward({{"x", Vector({x, x})}});
        session.SetWeights({{"idle", Vector({x, x})}});
        EXPECT_THAT(Elements(session.Backward(pass, {{"y", Vector({1, 2})}}).at("w")),
                    ElementsAre(x, 2 * x));
      }
    });
  }
}

TEST(Session, NamesWhatIsWrong) {
  const Model model = Parse(kModel);
  Session session(model);
  const Tensor x = Vector({1, 2});
  const Session::Pass pass = session.Forward({{"x", x}});
  ExpectFailure([&] { session.Forward({}); }, "the input 'x' is missing");
  ExpectFailure([&] { session.Forward({{"x", x}, {"q", x}}); }, "no input named 'q'. It has 'x'");
  ExpectFailure([&] { session.Forward({{"x", {}}}); }, "the Tensor for 'x' is empty");
  ExpectFailure([&] { session.Forward({{"x", {{1, 1}, std::vector{1.F}}}}); }, "[n], not [1, 1]");
  ExpectFailure([&] { session.Backward(pass, {{"y", Vector({1})}}); }, "shape [2], not [1]");
  ExpectFailure([&] { Session(model).Backward(pass, {}); }, "not from this Session");
  ExpectFailure(
      [&] {
        session.SetWeights({{"idle", x}, {"w", Vector({1})}});
      },
      "'w' has the shape [2]");
  EXPECT_THAT(Elements(session.Weights().at("idle")), ElementsAre(1, 1));
  ExpectFailure([&] { Session(model, {.frozen = {"fc*"}}); }, "'fc*' matches none");
  ExpectFailure([&] { Tensor({3}, std::vector{1.F}); }, "4 bytes cannot be a float32[3]");
  ExpectFailure([&] { x.values<double>(); }, "holds float32, not float64");
  ExpectFailure([&] { Model::FromBytes("nonsense"); }, "not an ONNX model");
}

}  // namespace
}  // namespace ortt::v1
