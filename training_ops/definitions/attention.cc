// Scaled dot-product attention.
#include "training_ops/definitions/attention.h"

#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/formulas.h"

namespace ortt {
namespace {

using enum attention::Input;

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

}  // namespace

void DefineAttention(Registry& registry) {
  registry.Add({
      .name = "ortt::Attention",
      .shapes = AttentionShapes,
      .size_inputs = {kScale, kRatio},
      .gradient =
          [](const Backward& g) {
            Values inputs = g.inputs;
            inputs.resize(kResult);
            inputs.insert(inputs.end(), {g.y, g.outputs.at(1), g.dy});
            return Ops(3, "ortt::AttentionGrad", inputs, g.attributes);
          },
      .passes =
          [](const Call&, int input, int output) {
            return output == 0 &&
                   (input <= kValue || input == kMask);  // So a trained mask is refused.
          },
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
  });
}

}  // namespace ortt
