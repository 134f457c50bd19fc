// Each optimizer is element-wise arithmetic, which fuses into one pass over its tensors.
#include "training_ops/definitions/optimizers.h"

#include "training_ops/definitions/formulas.h"

namespace ortt {
namespace {

// The inputs that the optimizers share. Scalars stay float64 until they meet a tensor.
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

std::vector<Dims> AdamWShapes(const Call& c) {
  const std::string decay = c.attributes.Get<std::string>("decay", "before");
  ORTT_CHECK(decay == "before" || decay == "after" || decay == "gradient",
             "'{}' is not a kind of decay", decay);
  CheckShape("the mean", c[5], c[0].shape());
  CheckShape("the mean square", c[6], c[0].shape());
  CheckShape("the gradient", c[1], c[0].shape());
  return {3, c[0].shape()};
}

Values AdamW(const Call& c) {
  AdamWShapes(c);
  const Step s(c);
  const Value beta1 = c[7], beta2 = c[8], epsilon = c[9], step = c[10];
  const std::string decay = c.attributes.Get<std::string>("decay", "before");

  // Both corrections move into scalars, which leaves one division for each element.
  const Value root = Unary("Sqrt", 1 - Binary("Pow", beta2, step));
  const Value size = s.Narrow(s.rate * root / (1 - Binary("Pow", beta1, step)));
  const Value floor = s.Narrow(decay == "after" ? epsilon : epsilon * root);
  const Value keep1 = s.Narrow(beta1), take1 = s.Narrow(1 - beta1);
  const Value keep2 = s.Narrow(beta2), take2 = s.Narrow(1 - beta2);

  const Value g = decay == "gradient" ? s.Penalized() : s.gradient;
  const Value mean = c[5] * keep1 + g * take1;
  const Value square = c[6] * keep2 + g * g * take2;
  const Value change = mean / (Unary("Sqrt", square) + floor) * size;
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

void DefineOptimizers(Registry& registry) {
  registry.Add({.name = "ortt::AdamW", .shapes = AdamWShapes, .lower = AdamW});
  registry.Add({.name = "ortt::SGD", .lower = Sgd});
  registry.Add({.name = "ortt::Conform", .size_inputs = {1}, .lower = Conform, .rearranges = true});
}

}  // namespace ortt
