// Each optimizer is element-wise arithmetic, which fuses into one pass over its tensors.
#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/formulas.h"

namespace ortt {
namespace {

// The inputs that the optimizers share. Scalars stay float64 until they are applied to a tensor.
struct Step {
  explicit Step(const Call& c) : weight(c[0]), rate(c[3]), decay(c[4]) {
    CheckShape("the gradient", c[1], weight.shape());
    gradient = KnownScalar(c[2]) == 1 ? c[1] : c[1] * Narrow(c[2]);
  }

  Value Narrow(Value scalar) const { return Cast(scalar, weight.dtype()); }
  bool Decays() const { return KnownScalar(decay) != 0; }
  Value Penalized() const { return Decays() ? gradient + weight * Narrow(decay) : gradient; }
  Value Shrunk(Value w) const { return Decays() ? w * Narrow(1 - rate * decay) : w; }

  Value weight, rate, decay, gradient;
};

// A half weight may have wider moments.
DType AdamWType(const Call& c, int output) {
  return c[output > 0 && IsHalf(c[0].dtype()) ? 4 + output : 0].dtype();
}

std::vector<Dims> AdamWShapes(const Call& c) {
  Choice(c, "decay", {"before", "after", "gradient"});
  CheckShape("the mean", c[5], c[0].shape());
  CheckShape("the mean square", c[6], c[0].shape());
  CheckShape("the gradient", c[1], c[0].shape());
  return {3, c[0].shape()};
}

Values AdamW(const Call& c) {
  const Step s(c);
  const Value beta1 = c[7], beta2 = c[8], epsilon = c[9], step = c[10];
  const std::string decay = c.attributes.Text("decay", "before");

  // Both bias corrections are folded into scalars, which leaves one division for each element.
  const Value root = Sqrt(1 - Pow(beta2, step));
  const Value size = s.Narrow(s.rate * root / (1 - Pow(beta1, step)));
  const Value floor = s.Narrow(decay == "after" ? epsilon : epsilon * root);
  const Value keep1 = s.Narrow(beta1), take1 = s.Narrow(1 - beta1);
  const Value keep2 = s.Narrow(beta2), take2 = s.Narrow(1 - beta2);

  const Value g = decay == "gradient" ? s.Penalized() : s.gradient;
  const Value mean = c[5] * keep1 + g * take1;
  const Value square = c[6] * keep2 + g * g * take2;
  const Value change = mean / (Sqrt(square) + floor) * size;
  if (decay == "after") return {s.Shrunk(s.weight - change), mean, square};
  return {(decay == "before" ? s.Shrunk(s.weight) : s.weight) - change, mean, square};
}

Values Sgd(const Call& c) {
  const Step s(c);
  if (!c[5]) return {s.weight - s.Penalized() * s.Narrow(s.rate)};
  CheckShape("the velocity", c[5], s.weight.shape());
  const Value velocity = c[5] * s.Narrow(c[6]) + s.Penalized();
  return {s.weight - velocity * s.Narrow(s.rate), velocity};
}

}  // namespace

void DefineOptimizers(Registry& registry) {
  registry.Add({.name = "ortt::AdamW", .type = AdamWType, .shapes = AdamWShapes, .lower = AdamW});
  registry.Add({.name = "ortt::SGD", .lower = Sgd});
}

}  // namespace ortt
