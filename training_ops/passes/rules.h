// The sets of rules that passes.cc lists, and the notation in which their patterns are written.
#pragma once

#include "core/passes/rewriter.h"
#include "training_ops/definitions/formulas.h"
#include "training_ops/passes/passes.h"
#include "training_ops/passes/value_facts.h"

namespace ortt {

struct PassContext {
  const Registry& registry;
  const ValueFacts* facts = nullptr;     // In recognition.
  const DeviceTraits* device = nullptr;  // When planning.
};

Rules ScalarRules(const PassContext& context);
Rules WidenedCopyRules(const PassContext& context);
Rules AttentionRules(const PassContext& context);
Rules LayerNormWithBiasRules(const PassContext& context);
Rules LayerNormRules(const PassContext& context);
Rules RmsNormRules(const PassContext& context);
Rules GeluRules(const PassContext& context);
Rules RotaryRules(const PassContext& context);
Rules CrossEntropyRules(const PassContext& context);
Rules MaskedSumRules(const PassContext& context);
Rules ProjectedLossRules(const PassContext& context);

Rules LabelCheckRules(const PassContext& context);
Rules TiledScatterRules(const PassContext& context);
Rules ScatterRules(const PassContext& context);
Rules BiasRules(const PassContext& context);
Rules HalfProductRules(const PassContext& context);
Rules HalfTableRules(const PassContext& context);
Rules PackedProductRules(const PassContext& context);
Rules PackedTableRules(const PassContext& context);
Rules ThinScaleRules(const PassContext& context);
Rules AddendRules(const PassContext& context);
Rules ThinProductRules(const PassContext& context);
Rules HalfResultRules(const PassContext& context);
// Applies its rules to the body of each fused node.
void MergeSteps(Graph& graph, const PassContext& context);

using M = const Match&;

inline Pattern operator+(const Pattern& a, const Pattern& b) { return {"Add", {a, b}, true}; }
inline Pattern operator*(const Pattern& a, const Pattern& b) { return {"Mul", {a, b}, true}; }
inline Pattern operator-(const Pattern& a, const Pattern& b) { return {"Sub", {a, b}}; }
inline Pattern operator/(const Pattern& a, const Pattern& b) { return {"Div", {a, b}}; }

template <typename... Patterns>
Pattern Apply(const char* op, const Patterns&... inputs) {
  return {op, {inputs...}};
}

template <typename... Patterns>
Pattern Either(const Patterns&... alternatives) {
  return Pattern::Either({alternatives...});
}

// `x` under any number of views.
inline Pattern Viewed(const Registry& registry, const Pattern& x) {
  return Pattern::Through([&](const Node& node) { return !!registry.Get(node.op).view; }, x);
}

inline Pattern AnyHalf() {
  return Pattern::Satisfying("a half tensor", [](Value x) { return IsHalf(x.dtype()); });
}

// A constant of one element and at most `rank` axes. With more, it could add axes to a result.
inline Pattern AnyNumber(int64_t rank = 0) {
  return Pattern::Satisfying("a number",
                             [=](Value x) { return KnownScalar(x) && x.rank() <= rank; });
}

// The same for the number that is nearest to `number` in its type.
Pattern Number(double number, int64_t rank = 0);

// That the part's value has this type.
inline Rule::Condition HasType(const Pattern& part, DType dtype, const char* statement) {
  return {statement, [=](M m) { return m[part].dtype() == dtype; }};
}

}  // namespace ortt
