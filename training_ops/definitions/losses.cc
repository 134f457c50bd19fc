// Cross-entropy, negative log-likelihood and CTC.
#include "training_ops/definitions/composite.h"
#include "training_ops/definitions/definitions.h"

namespace ortt {
namespace {

using G = const Backward&;

// For each row of `scores`, the element that its label names.
Value Picked(Value scores, Value labels) {
  return Flat(Op("GatherElements", {scores, Unsqueeze(labels, {1})}, {{"axis", 1}}));
}

Shapes CrossEntropyShapes(const Call& c) {
  ORTT_CHECK(c[0].rank() == 2 && c[1].dtype() == DType::kInt64,
             "the logits must be a matrix, and the labels int64");
  const int64_t rows = c[0].shape()[0];
  CheckShape("labels", c[1], {rows});
  return {{rows}, {rows, 2}};
}

Values PlainCrossEntropy(const Call& c) {
  const Value counted = IsCounted(c[1], c.attributes.Get<int64_t>("ignore_index"));
  const Value largest = Reduce("ReduceMax", c[0], c.builder->Integers({1}));
  const Value statistics = Concat({largest, 1 / Sum(Exp(c[0] - largest), {1}, true)}, 1);
  return {Where(counted, -Picked(Unary("LogSoftmax", c[0]), Where(counted, c[1], 0)), 0),
          Where(Unsqueeze(counted, {1}), statistics, 0)};
}

// Ignores the saved statistics, so that a second derivative need not pass through them.
Values PlainCrossEntropyGrad(const Call& c) {
  const Value labels = Unsqueeze(c[1], {1});
  const Value is_label = Equal(Positions(SizeAlong(c[0], 1)), labels);
  return {Where(IsCounted(labels, c.attributes.Get<int64_t>("ignore_index")),
                (Unary("Softmax", c[0]) - Cast(is_label, c[0].dtype())) * Unsqueeze(c[3], {1}), 0)};
}

void DefineCrossEntropy(Registry& registry) {
  // Only a GPU has it. Its result holds nothing.
  registry.Add({.name = "internal::CheckLabels",
                .shapes = [](const Call&) { return Shapes{Dims()}; },
                .has_effects = true});
  registry.Add({
      .name = "ortt::CrossEntropy",
      .shapes = CrossEntropyShapes,
      .lower = PlainCrossEntropy,
      .portable = PlainCrossEntropy,
      .gradient =
          [](G g) {
            return Values{
                Op("ortt::CrossEntropyGrad", {g[0], g[1], g.outputs.at(1), g.dy}, g.attributes)};
          },
      .passes = Leading(1),
  });
  registry.Add({
      .name = "ortt::CrossEntropyGrad",
      .shapes =
          [](const Call& c) {
            const Shapes forward = CrossEntropyShapes(c);
            CheckShape("statistics", c[2], forward[1]);
            CheckShape("dy", c[3], forward[0]);
            CheckSameType({c[0], c[2], c[3]});
            return SameShape(c);
          },
      .lower = PlainCrossEntropyGrad,
      .portable = PlainCrossEntropyGrad,
      .gradient = ThroughLowering,
      .passes = [](const Call&, int input, int) { return input != 2; },
  });
}

Shapes CtcShapes(const Call& c) {
  ORTT_CHECK(c[0].rank() == 3 && c[1].rank() == 2 && c[1].dtype() == DType::kInt64,
             "the scores must have 3 axes, and the targets must be a matrix of int64");
  CheckSameType({c[1], c[2], c[3]});
  const int64_t rows = c[0].shape()[1];
  CheckShape("targets", c[1], {rows, c[1].shape()[1]});
  CheckShape("input_lengths", c[2], {rows});
  CheckShape("target_lengths", c[3], {rows});
  const int64_t blank = c.attributes.Int("blank", 0);
  ORTT_CHECK(blank >= 0 && blank < c[0].shape()[2], "the blank must be one of the classes");
  return {{rows}};
}

// As in torch, there is no second derivative.
void DefineCtc(Registry& registry) {
  registry.Add({
      .name = "ortt::CtcLoss",
      .shapes = CtcShapes,
      .gradient =
          [](G g) {
            return Values{Op("ortt::CtcLossGrad", {g[0], g[1], g[2], g[3], g.dy}, g.attributes)};
          },
  });
  registry.Add({.name = "ortt::CtcLossGrad", .shapes = [](const Call& c) {
                  CheckShape("dy", c[4], CtcShapes(c)[0]);
                  CheckSameType({c[0], c[4]});
                  return SameShape(c);
                }});
}

// Scores of [batch, classes, more...] as [rows, classes], with a label for each row.
class Labelled {
 public:
  explicit Labelled(const Call& c)
      : call_(c), ignored_(c.attributes.Int("ignore_index", INT64_MIN)) {
    CheckIndexType(c[1]);
    const Value batch = SizeAlong(c[0], 0);
    const Value classes = SizeAlong(c[0], 1);
    const Value more = ProductOf(Slice(ShapeOf(c[0]), 0, 2, INT64_MAX));
    const Value planes = Reshape(Widened(c[0]), Concat({batch, classes, more}, 0));
    scores_ = Reshape(Transpose(planes, {0, 2, 1}), Concat({batch * more, classes}, 0));
    labels_ = Reshape(Cast(c[1], DType::kInt64), batch * more);
    counted_ = IsCounted(labels_, ignored_);
  }

  Value CrossEntropy() const {
    return Reduced(
        Ops(2, "ortt::CrossEntropy", {scores_, labels_}, {{"ignore_index", ignored_}})[0]);
  }

  Value NegativeLogLikelihood() const {
    Require(SafeLabels() >= 0, "a label is negative");
    return Reduced(Where(counted_, -Picked(scores_, SafeLabels()), 0));
  }

 private:
  Value SafeLabels() const { return Where(counted_, labels_, 0); }

  Value Reduced(Value losses) const {
    const std::string reduction = Choice(call_, "reduction", {"mean", "sum", "none"});
    Value weights = Cast(counted_, losses.dtype());
    if (call_[2]) {
      weights = Where(counted_, Gather(Widened(call_[2]), SafeLabels(), 0), 0);
      losses = losses * weights;
    }
    if (reduction == "none") {
      losses = Reshape(losses, ShapeOf(call_[1]));
    } else {
      losses = reduction == "sum" ? Total(losses) : Total(losses) / Total(weights);
    }
    return Cast(losses, call_[0].dtype());
  }

  const Call& call_;
  int64_t ignored_;
  Value scores_, labels_, counted_;
};

Values Conform(const Call& c) {
  Dims actual = c[0].shape();
  Dims expected = c[1].integers();
  std::erase(actual, 1);
  std::erase(expected, 1);
  ORTT_CHECK(actual == expected, "{} must have the shape {}, not {}",
             c.attributes.Get<std::string>("what"), ToString(c[1].integers()),
             ToString(c[0].shape()));
  return {Reshape(c[0], c[1])};
}

}  // namespace

void DefineLosses(Registry& registry) {
  registry.Add({.name = "ortt::Conform", .size_inputs = {1}, .lower = Conform, .rearranges = true});
  DefineCrossEntropy(registry);
  DefineCtc(registry);
  registry.Add({.name = "SoftmaxCrossEntropyLoss", .expand = [](const Call& c) -> Values {
                  return {Labelled(c).CrossEntropy(), Op("LogSoftmax", {c[0]}, {{"axis", 1}})};
                }});
  registry.Add({.name = "NegativeLogLikelihoodLoss", .expand = [](const Call& c) {
                  return Values{Labelled(c).NegativeLogLikelihood()};
                }});
}

}  // namespace ortt
