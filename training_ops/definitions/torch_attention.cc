// Attention for torch's fused kernels, which have their own statistics and their own random stream.
// Where no such kernel is lent, it is ortt::Attention, which backward then computes again.
#include "training_ops/definitions/attention.h"
#include "training_ops/definitions/causal_masks.h"
#include "training_ops/definitions/composite.h"
#include "training_ops/definitions/definitions.h"

namespace ortt {
namespace {

namespace in_torch {

using enum attention::Input;

Call AsOurs(const Call& c) {
  Call ours = {c.builder, "ortt::Attention", c.inputs, c.attributes, 2};
  ours.inputs.resize(kResult);
  ours.attributes.Erase("kernel");
  ours.attributes.Erase("unmasked_kernel");
  return ours;
}

Shapes ForwardShapes(const Call& c) {
  const Dims y = c.builder->registry().Get("ortt::Attention").shapes(AsOurs(c))[0];
  const bool pads_rows = Choice(c, "kernel", {"flash", "efficient", "cpu"}) == "efficient";
  return {y, {y[0], y[1], pads_rows ? RoundUp(y[2], 32) : y[2]}, {2}};
}

// With a flag in place of a causal mask, a kernel skips half the scores, and flash can serve.
Call WithoutMask(Call c) {
  c.inputs[kMask] = {};
  c.attributes.Set("is_causal", 1);
  c.attributes.Set("kernel",
                   c.attributes.Text("unmasked_kernel", c.attributes.Get<std::string>("kernel")));
  return c;
}

// Backward sees only the saved mask, and not how it was made. So forward tells it that the mask was
// dropped, by giving the random state a second axis.
Values ForwardIfCausal(const Call& c) {
  const int64_t length = c[kQuery].shape()[2];
  if (!c[kMask] || c[kKey].shape()[2] != length || !attention::IsCausalMask(c[kMask], length))
    return {};
  Values results = c.builder->Emit(WithoutMask(c));
  results[2] = Reshape(results[2], {1, 2});
  return results;
}

bool HasDroppedMask(const Call& c) { return c[kMask] && c[kDrawn].rank() == 2; }

Call GradientWithoutMask(const Call& c) {
  Call call = WithoutMask(c);
  call.inputs[kDrawn] = Flat(c[kDrawn]);
  return call;
}

Values GradientsIfCausal(const Call& c) {
  return HasDroppedMask(c) ? c.builder->Emit(GradientWithoutMask(c)) : Values();
}

Shapes GradientShapes(const Call& c) {
  if (HasDroppedMask(c)) return GradientShapes(GradientWithoutMask(c));
  const Shapes forward = ForwardShapes(c);
  CheckSameType({c[kQuery], c[kResult], c[kGradient]});
  CheckShape("the result", c[kResult], forward[0]);
  CheckShape("statistics", c[kStatistics], forward[1]);
  CheckShape("dy", c[kGradient], forward[0]);
  CheckShape("the random state", c[kDrawn], forward[2]);
  return {c[kQuery].shape(), c[kKey].shape(), c[kValue].shape()};
}

Call InFloat32(const Call& c) {
  Call ours = AsOurs(c);
  for (const int input : {kQuery, kKey, kValue, kMask}) ours.inputs[input] = Widened(c[input]);
  return ours;
}

Values Forward(const Call& c) {
  const Shapes shapes = ForwardShapes(c);
  return {Cast(c.builder->Emit(InFloat32(c))[0], c[kQuery].dtype()),
          Filled(c.builder->Scalar(DType::kFloat32, 0), shapes[1], 0),
          Filled(c.builder->Integer(0), shapes[2], 0)};
}

Values Gradients(const Call& c) {
  Call ours = InFloat32(c);
  const Values forward = c.builder->Emit(ours);
  ours.inputs.insert(ours.inputs.end(), {forward[0], forward[1], Widened(c[kGradient])});
  Values gradients = Ops(3, "ortt::AttentionGrad", ours.inputs, ours.attributes);
  for (Value& gradient : gradients) gradient = Cast(gradient, c[kQuery].dtype());
  return gradients;
}

Values Gradient(const Backward& g) {
  ORTT_CHECK(!g[kMask] || !g.needs[kMask], "its mask cannot be trained");
  Values inputs = g.inputs;
  inputs.resize(kResult);
  inputs.insert(inputs.end(), {g.y, g.outputs.at(1), g.dy, g.outputs.at(2)});
  return Ops(3, attention::kGradInTorch, inputs, g.attributes);
}

// The formula would draw another mask than torch's kernel has drawn.
Values SecondDerivative(const Backward& g) {
  if (g[kSeed]) {
    Fail<ErrorKind::kUnsupported>(
        "torch's fused attention with dropout has no second derivative. Set "
        "ORTT_DISABLE=torch-kernels to use our own kernels");
  }
  return ThroughLowering(g);
}

}  // namespace in_torch
}  // namespace

void DefineTorchAttention(Registry& registry) {
  using enum attention::Input;
  registry.Add({
      .name = attention::kInTorch,
      .profiled_as = "ortt::Attention",
      .type =
          [](const Call& c, int output) {
            return output == 0 ? c[0].dtype() : output == 1 ? DType::kFloat32 : DType::kInt64;
          },
      .shapes = in_torch::ForwardShapes,
      .size_inputs = {kScale, kRatio},
      .simplify = in_torch::ForwardIfCausal,
      .lower = in_torch::Forward,
      .gradient = in_torch::Gradient,
      .passes = [](const Call&, int input,
                   int output) { return output == 0 && (input <= kValue || input == kMask); },
      .depth = [](const Dims&, const Dims& key) { return 4 * key.at(2); },
      .keeps_halves = true,
  });
  registry.Add({
      .name = attention::kGradInTorch,
      .profiled_as = "ortt::AttentionGrad",
      .shapes = in_torch::GradientShapes,
      .size_inputs = {kScale, kRatio},
      .simplify = in_torch::GradientsIfCausal,
      .lower = in_torch::Gradients,
      .gradient = in_torch::SecondDerivative,
      .passes = [](const Call&, int input, int) { return input <= kValue || input == kGradient; },
      .keeps_halves = true,
  });
}

}  // namespace ortt
