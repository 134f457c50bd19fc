// Scaled dot-product attention.
#include "training_ops/definitions/attention.h"

#include <cmath>

#include "training_ops/definitions/composite.h"
#include "training_ops/definitions/definitions.h"

namespace ortt {
namespace attention {

Value ForEachHead(Value x, Value query) {
  const Value heads = SizeAlong(query, 1);
  const auto shape = [&](Value middle) {
    return Concat({SizeAlong(x, 0), middle, Slice(ShapeOf(x), 0, 2, 4)}, 0);
  };
  const Value groups = Concat({SizeAlong(x, 1), heads / SizeAlong(x, 1)}, 0);
  return Reshape(Expand(Unsqueeze(x, {2}), shape(groups)), shape(heads));
}

Value Scores(Value query, Value key, Value scale) {
  return MatMul(query, Transpose(ForEachHead(key, query), {0, 1, 3, 2})) *
         Cast(scale, query.dtype());
}

Value Masked(Value scores, Value mask) {
  if (!mask) return scores;
  return mask.dtype() == DType::kBool ? Where(mask, scores, -INFINITY) : scores + mask;
}

Value Weights(Value scores) {
  const Value is_blind =
      Equal(Reduce("ReduceMax", scores, scores.builder().Integers({-1})), -INFINITY);
  return Where(is_blind, 0, Unary("Softmax", Where(is_blind, 0, scores)));
}

}  // namespace attention

namespace {

using namespace attention;  // NOLINT(google-build-using-namespace)

Shapes AttentionShapes(const Call& c) {
  CheckSameType({c[kQuery], c[kKey], c[kValue]});
  const Dims q = c[kQuery].shape();
  const Dims v = c[kValue].shape();
  ORTT_CHECK(q.size() == 4 && v.size() == 4, "query, key and value must have four axes");
  ORTT_CHECK(v[1] > 0 && q[1] % v[1] == 0, "{} heads cannot share {} key heads", q[1], v[1]);
  CheckShape("the key", c[kKey], {q[0], v[1], v[2], q[3]});
  CheckShape("the value", c[kValue], {q[0], v[1], v[2], v[3]});
  if (c[kMask]) {
    const Dims scores = {q[0], q[1], q[2], v[2]};
    ORTT_CHECK(BroadcastShapes(c[kMask].shape(), scores) == scores,
               "the mask is larger than the scores");
    if (c[kMask].dtype() != DType::kBool) CheckSameType({c[kQuery], c[kMask]});
  }
  ORTT_CHECK(KnownScalar(c[kScale]) && KnownScalar(c[kRatio]), "scale and ratio must be scalars");
  if (KnownScalar(c[kRatio]) != 0) {
    ORTT_CHECK(c[kSeed].dtype() == DType::kInt64, "the seed must be int64");
    CheckShape("the seed", c[kSeed], {});
  }
  return {{q[0], q[1], q[2], v[3]}, {q[0], q[1], q[2], 2}};
}

// Attention with its scores stored, for portable graphs, a trained mask and higher derivatives.
class Plain {
 public:
  explicit Plain(const Call& c) : c_(c) {
    scores_ = Masked(Scores(c[kQuery], c[kKey], c[kScale]), c[kMask]);
    if (c.attributes.Flag("is_causal")) {
      const Value row = Unsqueeze(Positions(SizeAlong(scores_, 2)), {1});
      scores_ = Masked(scores_, Positions(SizeAlong(scores_, 3)) <= row);
    }
    weights_ = Weights(scores_);
  }

  Values Forward() const {
    const Value last = c_.builder->Integers({-1});
    const Values statistics = {Reduce("ReduceMax", scores_, last),
                               Reduce("ReduceMax", weights_, last)};
    return {MatMul(Dropped(weights_), Shared(kValue)), Concat(statistics, -1)};
  }

  Value ScoresGradient(Value dy) const {
    const Value d_weights = Dropped(MatMul(dy, Transposed(Shared(kValue))));
    return weights_ * (d_weights - Sum(d_weights * weights_, {-1}, /*keep_axes=*/true));
  }

  Values Gradients(Value dy) const {
    const Value d_product = ScoresGradient(dy) * Cast(c_[kScale], dy.dtype());
    return {MatMul(d_product, Shared(kKey)), Gathered(MatMul(Transposed(d_product), c_[kQuery])),
            Gathered(MatMul(Transposed(Dropped(weights_)), dy))};
  }

 private:
  static Value Transposed(Value x) { return Transpose(x, {0, 1, 3, 2}); }
  Value Shared(Input input) const { return ForEachHead(c_[input], c_[kQuery]); }

  // The sum over the heads that share a key head.
  Value Gathered(Value x) const {
    const Value heads = SizeAlong(c_[kKey], 1);
    const Value shape =
        Concat({SizeAlong(x, 0), heads, SizeAlong(x, 1) / heads, Slice(ShapeOf(x), 0, 2, 4)}, 0);
    return Sum(Reshape(x, shape), {2}, /*keep_axes=*/false);
  }

  Value Dropped(Value x) const {
    if (!c_[kSeed]) return x;
    return Op("ortt::Dropout", {x, c_[kRatio], c_[kSeed]},
              {{"stream", c_.attributes.Int("stream", 0)}});
  }

  const Call& c_;
  Value scores_, weights_;
};

Values PlainForward(const Call& c) { return Plain(c).Forward(); }
Values PlainGradients(const Call& c) { return Plain(c).Gradients(c[kGradient]); }

Values AttentionGradient(const Backward& g) {
  Values inputs = g.inputs;
  inputs.resize(kResult);
  inputs.insert(inputs.end(), {g.y, g.outputs.at(1), g.dy});
  Values gradients = Ops(3, "ortt::AttentionGrad", inputs, g.attributes);
  gradients.resize(kMask + 1);
  if (g[kMask] && g.needs[kMask]) {
    gradients[kMask] = SumToShape(Plain(g).ScoresGradient(g.dy), ShapeOf(g[kMask]));
  }
  return gradients;
}

bool IsTrainable(int input) { return input <= kValue || input == kMask || input == kGradient; }

}  // namespace

void DefineAttention(Registry& registry) {
  registry.Add({
      .name = "ortt::Attention",
      .shapes = AttentionShapes,
      .size_inputs = {kScale, kRatio},
      .lower = PlainForward,
      .portable = PlainForward,
      .gradient = AttentionGradient,
      .passes = [](const Call&, int input,
                   int output) { return output == 0 && IsTrainable(input); },
      .depth = [](const Dims&, const Dims& key) { return 4 * key.at(2); },
  });
  registry.Add({
      .name = "ortt::AttentionGrad",
      .shapes = [](const Call& c) -> Shapes {
        const Shapes forward = AttentionShapes(c);
        CheckSameType({c[kQuery], c[kResult], c[kStatistics], c[kGradient]});
        CheckShape("the result", c[kResult], forward[0]);
        CheckShape("statistics", c[kStatistics], forward[1]);
        CheckShape("dy", c[kGradient], forward[0]);
        return {c[kQuery].shape(), c[kKey].shape(), c[kValue].shape()};
      },
      .size_inputs = {kScale, kRatio},
      .lower = PlainGradients,
      .portable = PlainGradients,
      .gradient = ThroughLowering,
      .passes = [](const Call&, int input, int) { return IsTrainable(input); },
  });
}

}  // namespace ortt
