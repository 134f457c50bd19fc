// Joins pairs of float32 steps inside fused nodes, so that the CPU stores a tile once and not
// twice. Each joint step rounds as its two parts do.
#include <set>

#include "core/base/switches.h"
#include "core/passes/prune.h"
#include "training_ops/passes/fuse_elementwise.h"
#include "training_ops/passes/rules.h"

namespace ortt {
namespace {

// `zeros` are the inputs of the body at hand that are the constant +0.
Rules StepRules(const std::set<ValueId>& zeros) {
  const auto a_float = [] {
    return Pattern::Satisfying("float32", [](Value x) { return x.dtype() == DType::kFloat32; });
  };
  const Pattern a = a_float(), b, c = a_float(), d = a_float(), e;
  const Pattern zero = Pattern::Satisfying("0", [&](Value x) { return zeros.contains(x.id()); });
  const auto joint = [&](const Pattern& pattern, const char* op) -> Rule {
    return {pattern, {}, [=](M m) { return Op(op, {m[a], m[b], m[c]}); }};
  };
  const Pattern less = Apply("Less", a, b);
  return {
      joint(a * b + c, "internal::MulAdd"),
      joint(a * b * c, "internal::MulMul"),
      joint((a - b) * c, "internal::SubMul"),
      joint((a + b) * c, "internal::AddMul"),
      joint(a + b + c, "internal::AddAdd"),
      // In this order only, since the order of Min's operands decides between 0 and -0.
      joint(Apply("Min", Apply("Max", a, b), c), "internal::MaxMin"),
      // The gradients of Relu and HardTanh, without their tiles of bools.
      joint(Apply("Where", Apply("LessOrEqual", a, b), zero, c), "internal::DropIfLessOrEqual"),
      joint(Apply("Where", less, c, zero), "internal::KeepIfLess"),
      {Apply("Where", Apply("And", less, Apply("Less", d, e)), c, zero),
       {},
       [=](M m) {
         return Op("internal::KeepIfLess",
                   {m[d], m[e], Op("internal::KeepIfLess", {m[a], m[b], m[c]})});
       }},
  };
}

bool IsPlusZero(const Tensor& constant) {
  return constant && constant.count() == 1 && constant.dtype() == DType::kFloat32 &&
         constant.ToBytes() == std::string(4, 0);
}

}  // namespace

void MergeSteps(Graph& graph, const PassContext& context) {
  if (!context.device->has_merged_steps || !IsEnabled("merge-steps")) return;
  std::set<ValueId> zeros;
  Rules rules;
  for (Node& node : graph.nodes) {
    if (node.op != kFusedElementwise) continue;
    Graph body = *node.attributes.Get<Subgraph>("body");
    if (body.nodes.size() == 1) continue;
    if (rules.empty()) rules = StepRules(zeros);
    zeros.clear();
    for (size_t index = 0; index < node.inputs.size(); ++index) {
      if (IsPlusZero(graph.values[node.inputs[index]].constant)) zeros.insert(body.inputs[index]);
    }
    if (!Rewrite(body, context.registry, rules, "merge-steps")) continue;
    Prune(body, context.registry);
    node.attributes.Set("body", std::make_shared<const Graph>(std::move(body)));
  }
}

}  // namespace ortt
