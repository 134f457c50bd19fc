// Where no kernel of torch's is lent, this is ortt::Attention, which backward then computes again.
#include "training_ops/definitions/torch_attention.h"

#include "training_ops/definitions/causal_masks.h"
#include "training_ops/definitions/composite.h"
#include "training_ops/definitions/definitions.h"

namespace ortt {
namespace {

namespace in_torch {

using enum attention::Input;

bool Suits(const std::string& kernel, const Call& c) {
  constexpr int64_t kMostBlocks = 65535;
  const Dims q = c[kQuery].shape(), v = c[kValue].shape();
  const bool drops = KnownScalar(c[kRatio]) != 0;
  if (std::min(Product(q), Product(v)) == 0 || KnownScalar(c[kRatio]) >= 1) return false;
  if (kernel == "cpu") return q[3] == v[3] && !drops;
  if (q[3] % 8 != 0 || v[3] % 8 != 0 || std::max(q[0], q[1]) > kMostBlocks) return false;
  if (kernel == "efficient") return q[1] == v[1];
  return kernel == "flash" && !c[kMask] && q[3] == v[3] && q[3] <= (drops ? 192 : 256) &&
         (q[2] == v[2] || !c.attributes.Flag("is_causal"));
}

// With a flag in place of a causal mask, a kernel skips half the scores, and flash can serve. Only
// forward sees how the mask was made, so its verdict is a value that backward saves.
Values UnlessCausal(const Call& c) {
  const Dims shape = c[0].shape();
  const bool is_causal =
      shape.size() > 1 && shape.back() > 1 && attention::IsCausalMask(c[0], shape.back());
  return {is_causal ? Filled(c[0], {0}, 0) : c[0]};
}

bool HasEmptyMask(const Call& c) { return c[kMask] && c[kMask].shape() == Dims{0}; }

Call WithFlagForMask(Call c) {
  if (!HasEmptyMask(c)) return c;
  c.inputs[kMask] = {};
  c.attributes.Set("is_causal", 1);
  return c;
}

Values ReplaceEmptyMask(const Call& c) {
  return HasEmptyMask(c) ? c.builder->Emit(WithFlagForMask(c)) : Values();
}

Call AsOurs(const Call& c) {
  Call ours = WithFlagForMask({c.builder, "ortt::Attention", c.inputs, c.attributes, 2});
  ours.inputs.resize(kResult);
  ours.attributes.Erase("kernels");
  return ours;
}

Shapes ForwardShapes(const Call& c) {
  const Dims y = c.builder->registry().Get("ortt::Attention").shapes(AsOurs(c))[0];
  const bool pads_rows = attention::TorchKernelFor(WithFlagForMask(c)) == "efficient";
  return {y, {y[0], y[1], pads_rows ? RoundUp(y[2], 32) : y[2]}, {2}};
}

Shapes GradientShapes(const Call& c) {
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
  for (const int input : {kQuery, kKey, kValue, kMask}) ours.inputs[input] = Widened(ours[input]);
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

std::string attention::TorchKernelFor(const Call& call) {
  for (const std::string& kernel : call.attributes.Get<std::vector<std::string>>("kernels")) {
    if (in_torch::Suits(kernel, call)) return kernel;
  }
  return "";
}

void DefineTorchAttention(Registry& registry) {
  using enum attention::Input;
  registry.Add({.name = "ortt::UnlessCausal",
                .lower = in_torch::UnlessCausal,
                .passes = Leading(0),
                .keeps_halves = true,
                .is_never_repeated = true});
  registry.Add({
      .name = attention::kInTorch,
      .profiled_as = "ortt::Attention",
      .type =
          [](const Call& c, int output) {
            return output == 0 ? c[0].dtype() : output == 1 ? DType::kFloat32 : DType::kInt64;
          },
      .shapes = in_torch::ForwardShapes,
      .size_inputs = {kScale, kRatio},
      .simplify = in_torch::ReplaceEmptyMask,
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
      .simplify = in_torch::ReplaceEmptyMask,
      .lower = in_torch::Gradients,
      .gradient = in_torch::SecondDerivative,
      .passes = [](const Call&, int input, int) { return input <= kValue || input == kGradient; },
      .keeps_halves = true,
  });
}

}  // namespace ortt
