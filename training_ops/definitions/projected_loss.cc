#include "training_ops/definitions/projected_loss.h"

#include <cmath>

#include "training_ops/definitions/composite.h"
#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/recognized.h"

namespace ortt {
namespace {

namespace projected {

enum Input { kFeatures, kWeights, kBias, kLabels, kPlanes, kInputs };

bool IsTrained(const Call& c, int input) {
  return std::ranges::count(c.attributes.Get<Dims>("trained"), input) > 0;
}

Attributes Ignoring(const Call& c) {
  return {{"ignore_index", c.attributes.Get<int64_t>("ignore_index")}};
}

Value Logits(const Call& c) {
  const Value product = MatMul(c[kFeatures], c[kWeights]);
  return c[kBias] ? product + c[kBias] : product;
}

Value Rounded(const Call& c, Value x) {
  return c.attributes.Flag(kInBFloat16) ? Cast(Cast(x, DType::kBFloat16), x.dtype()) : x;
}

// For Logits, whose gradient is given.
Values LogitsGradients(const Call& c, Value d_logits) {
  return {Op("ortt::MatMulGradA", {d_logits, c[kWeights], ShapeOf(c[kFeatures])}),
          Op("ortt::MatMulGradB", {d_logits, c[kFeatures], ShapeOf(c[kWeights])}),
          c[kBias] ? SumToShape(d_logits, ShapeOf(c[kBias])) : Value()};
}

Shapes KernelShapes(const Call& c) {
  Shapes shapes = {Dims()};
  for (const int input : {kFeatures, kWeights, kBias})
    shapes.push_back(IsTrained(c, input) ? c[input].shape() : Dims());
  return shapes;
}

Values FormulaOfBlock(const Call& c) {
  const Value logits = Rounded(c, Logits(c));
  const Values rows = Ops(2, "ortt::CrossEntropy", {logits, c[kLabels]}, Ignoring(c));
  const Value ones = Filled(logits, c[kLabels].shape(), 1);
  const Values gradients = LogitsGradients(
      c,
      Rounded(c, Op("ortt::CrossEntropyGrad", {logits, c[kLabels], rows[1], ones}, Ignoring(c))));
  Values results = {Total(rows[0])};
  for (const int input : {kFeatures, kWeights, kBias})
    results.push_back(IsTrained(c, input) ? gradients[input] : ScalarLike(logits, 0));
  return results;
}

// A GPU runs this. It takes many rows in blocks, so that it never holds all the logits. Each block
// has its own gradient of the weights, so trained weights allow fewer blocks.
Values KernelFormula(const Call& c) {
  constexpr int64_t kMostLogits = 1 << 27, kRowStep = 64;
  const int64_t rows = c[kFeatures].shape()[0], width = c[kWeights].shape()[0];
  int64_t count = CeilDiv(rows * c[kWeights].shape()[1], kMostLogits);
  if (IsTrained(c, kWeights))
    count = std::min(count, static_cast<int64_t>(std::sqrt(rows / (2 * width))));
  if (count <= 1) return FormulaOfBlock(c);
  const int64_t step = RoundUp(CeilDiv(rows, count), kRowStep);
  Values totals, d_features;
  for (int64_t first = 0; first < rows; first += step) {
    Call block = c;
    for (const int input : {kFeatures, kLabels})
      block.inputs[input] = Slice(c[input], 0, first, first + step);
    const Values results = FormulaOfBlock(block);
    d_features.push_back(results[1 + kFeatures]);
    if (first == 0) totals = results;
    for (const int output : {0, 1 + kWeights, 1 + kBias}) {
      if (first > 0) totals[output] = totals[output] + results[output];
    }
  }
  if (IsTrained(c, kFeatures)) totals[1 + kFeatures] = Concat(d_features, 0);
  return totals;
}

Values KernelGradient(const Backward& g) {
  if (std::ranges::count_if(g.gradients, &Value::operator bool) > 1 || !g.dy)
    return ThroughLowering(g);
  // A mean over no labelled row scales by infinity, and yet its gradients are zeros.
  const Value is_labelled = IsCounted(g[kLabels], g.attributes.Get<int64_t>("ignore_index"));
  const Value scale = Where(Total(Cast(is_labelled, DType::kInt64)) > 0, g.dy, 0);
  Values gradients(kBias + 1);
  for (const int input : {kFeatures, kWeights, kBias}) {
    if (!g[input] || !g.needs[input]) continue;
    if (!IsTrained(g, input)) return ThroughLowering(g);
    gradients[input] = scale * g.outputs.at(1 + input);
  }
  return gradients;
}

// Backward scales the weights' gradient, which is one more pass over it. Only many rows repay that.
bool SuitsKernel(const Call& c) {
  constexpr int64_t kLeastLogits = 1 << 20, kLeastLogitsIfTrained = 1 << 22,
                    kLeastRowsIfTrained = 256;
  const Dims weights = c[kWeights].shape();
  if (weights.size() != 2 || c[kFeatures].rank() == 0 || c[kLabels].rank() != 1) return false;
  const int64_t rows = c[kLabels].shape()[0], width = weights[0], classes = weights[1];
  const int64_t logits = Product(Dims{rows, classes});
  const bool is_plain_layer = c[kFeatures].shape().back() == width && width > 1 &&
                              Product(c[kFeatures].shape()) == rows * width &&
                              (!c[kBias] || c[kBias].shape() == Dims{classes});
  return is_plain_layer && c[kFeatures].dtype() == DType::kFloat32 &&
         c[kLabels].dtype() == DType::kInt64 &&
         (!c[kPlanes] || c[kPlanes].integers() == Dims{rows, classes, 1}) && classes > width &&
         (IsTrained(c, kWeights) ? logits >= kLeastLogitsIfTrained && rows >= kLeastRowsIfTrained
                                 : logits >= kLeastLogits);
}

Values Lower(const Call& c) {
  const int64_t rows = Product(c[kLabels].shape());
  if (SuitsKernel(c)) {
    const Value features = Reshape(c[kFeatures], {rows, c[kWeights].shape()[0]});
    const Values all = CallOnce(c, kInputs, 4, kProjectedLoss,
                                {features, c[kWeights], c[kBias], c[kLabels]}, c.attributes);
    return {all[0], all[0], all[1], all[2], all[3]};
  }
  const Value logits =
      CallOnce(c, kInputs, 1, "internal::Logits", {c[kFeatures], c[kWeights], c[kBias]}, {})[0];
  Value scores = Rounded(c, logits);
  if (c[kPlanes]) scores = Transpose(Reshape(scores, c[kPlanes]), {0, 2, 1});
  const Dims shape = {rows, Product(logits.shape()) / std::max<int64_t>(rows, 1)};
  const Values losses = CallOnce(c, kInputs + 1, 2, "ortt::CrossEntropy",
                                 {Reshape(scores, shape), c[kLabels]}, Ignoring(c));
  return {Total(losses[0]), logits, losses[0], losses[1], ScalarLike(logits, 0)};
}

}  // namespace projected
}  // namespace

void DefineProjectedLoss(Registry& registry) {
  using namespace projected;  // NOLINT(google-build-using-namespace)
  OpDef layer = AroundCall("ortt::ProjectedCrossEntropy", projected::Lower, kInputs, {kPlanes},
                           {kFeatures, kWeights, kBias});
  layer.depth = [](const Dims& features, const Dims&) { return features.back(); };
  registry.Add(std::move(layer));
  registry.Add({.name = "internal::Logits",
                .lower = [](const Call& c) { return Values{Logits(c)}; },
                .gradient = [](const Backward& g) { return LogitsGradients(g, g.dy); }});
  registry.Add({.name = kProjectedLoss,
                .type = AlwaysType(DType::kFloat32),
                .shapes = KernelShapes,
                .lower = KernelFormula,
                .gradient = KernelGradient,
                .passes = Leading(kBias + 1, 4)});
}

}  // namespace ortt
