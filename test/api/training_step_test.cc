#include "api/training_step.h"

#include "test/fixture.h"

namespace ortt {
namespace {

using testing::ElementsAre;

class Steps : public GraphTest {};

TEST_F(Steps, StagesMeetAtALinkAndTheirGradientsAddUp) {
  const Value x = Input("x");
  const Value trunk = x * Input("w");
  Return({trunk * 2, trunk * 3});
  const TrainingStep step(graph_, {1, 0}, environment_);
  const Slot link{Slot::kLink, 0};
  ASSERT_EQ(step.stages().size(), 3);
  EXPECT_THAT(step.stages()[0].results, ElementsAre(link));
  EXPECT_THAT(step.stages()[2].sources, ElementsAre(link));

  const auto pass = step.Forward({Floats({2}, {1, 2}), Floats({2}, {5, 7})}, {});
  EXPECT_THAT(pass[link].shape(), ElementsAre(2));
  const Tensor ones = Floats({2}, {1, 1});
  const Tensors both = TrainingStep::Backward(pass, {ones, ones}, {});
  EXPECT_THAT(Elements(both.at(0)), ElementsAre(5, 10));  // They come in the order of `wrt`.
  EXPECT_THAT(Elements(both.at(1)), ElementsAre(25, 35));
  EXPECT_THAT(Elements(TrainingStep::Backward(pass, {Tensor(), ones}, {})[0]), ElementsAre(3, 6));
}

TEST_F(Steps, GradientThatNoOutputSendsIsAbsent) {
  const Value first = Input("first");
  const Value second = Input("second");
  Return({first * 2, second * 3});
  const TrainingStep step(graph_, {0, 1}, environment_);
  const Tensor one = Floats({1}, {1});
  const Tensors gradients = TrainingStep::Backward(step.Forward({one, one}, {}), {one, {}}, {});
  EXPECT_THAT(Elements(gradients.at(0)), ElementsAre(2));
  EXPECT_FALSE(gradients.at(1));
}

}  // namespace
}  // namespace ortt
