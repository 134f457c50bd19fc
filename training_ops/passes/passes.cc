#include "training_ops/passes/passes.h"

#include <algorithm>
#include <array>
#include <cstdio>

#include "core/base/switches.h"
#include "core/passes/prune.h"
#include "core/passes/verify.h"
#include "training_ops/passes/fuse_chains.h"
#include "training_ops/passes/fuse_elementwise.h"
#include "training_ops/passes/partial_saves.h"
#include "training_ops/passes/rules.h"
#include "training_ops/passes/store_halves.h"

namespace ortt {
namespace {

enum class Phase { kRecognition, kPlanning };

struct Pass {
  Phase phase;
  std::string_view name;  // In ORTT_DISABLE and the debug log.
  Rules (*rules)(const PassContext&);
  void (*run)(Graph&, const PassContext&) = nullptr;  // For a pass that is not a set of rules.
};

// Kernels take element-wise nodes only inside fused ones, so turning this off fuses each alone.
void Fuse(Graph& graph, const PassContext& context) {
  if (context.device->is_gpu) FuseChains(graph, context.registry, *context.device);
  FuseElementwise(graph, context.registry);
}

void KeepHalves(Graph& graph, const PassContext& context) {
  if (context.device->is_gpu && IsEnabled("half-results"))
    StoreHalves(graph, context.registry, *context.device);
}

// In the order in which they run.
constexpr auto kPasses = std::to_array<Pass>({
    {Phase::kRecognition, "fold-scalars", ScalarRules},
    {Phase::kRecognition, "save-halves", WidenedCopyRules},
    {Phase::kRecognition, "attention", AttentionRules},
    {Phase::kRecognition, "layer-norm", LayerNormWithBiasRules},
    {Phase::kRecognition, "layer-norm", LayerNormRules},
    {Phase::kRecognition, "rms-norm", RmsNormRules},
    {Phase::kRecognition, "gelu", GeluRules},
    {Phase::kRecognition, "rotary", RotaryRules},
    {Phase::kRecognition, "cross-entropy", CrossEntropyRules},
    {Phase::kRecognition, "masked-sum", MaskedSumRules},
    {Phase::kRecognition, "projected-loss", ProjectedLossRules},
    {Phase::kPlanning, "check-labels", LabelCheckRules},
    {Phase::kPlanning, "tile-scatters", TiledScatterRules},
    {Phase::kPlanning, "merge-scatters", ScatterRules},
    {Phase::kPlanning, "move-scales", ThinScaleRules},
    {Phase::kPlanning, "fuse-bias", BiasRules},
    {Phase::kPlanning, "half-products", HalfProductRules},
    {Phase::kPlanning, "half-tables", HalfTableRules},
    {Phase::kPlanning, "fuse-addend", AddendRules},
    {Phase::kPlanning, "packed-weights", PackedProductRules},
    {Phase::kPlanning, "packed-tables", PackedTableRules},
    {Phase::kPlanning, "join-products", ThinProductRules},
    {Phase::kPlanning, "half-results", HalfResultRules},
    {Phase::kPlanning, "half-results", nullptr, KeepHalves},
    {Phase::kPlanning, "fuse-elementwise", nullptr, Fuse},
    {Phase::kPlanning, "merge-steps", nullptr, MergeSteps},
});

// The optimisations that autodiff, the planner and the kernels make by themselves.
constexpr auto kOtherSwitches = std::to_array<std::string_view>(
    {"all", "recompute", "factor-sums", "sample-means", "share-plans", "in-place",
     "packed-products", "skip-zero-rows", "skip-unneeded-rows", "winograd", "large-tiles",
     "patch-products", "generate-code", "narrow-indices", "join-launches", "vectors",
     "attention-tiles", "torch-kernels", "onednn"});

void CheckSwitches() {
  for (const std::string& name : DisabledOptimizations()) {
    ORTT_CHECK(std::ranges::count(kPasses, name, &Pass::name) > 0 ||
                   std::ranges::count(kOtherSwitches, name) > 0,
               "ORTT_DISABLE names '{}', which is no rewrite", name);
  }
}

void Run(Phase phase, Graph& graph, const PassContext& context) {
  CheckSwitches();
  const bool verifies = IsDebugging("verify");
  const std::set<ValueId> returned =
      phase == Phase::kPlanning ? FindReturnedValues(graph, context.registry) : std::set<ValueId>();
  for (const Pass& pass : kPasses) {
    if (pass.phase != phase) continue;
    if (pass.run) {
      pass.run(graph, context);
    } else {
      // Constant folding plans many graphs of one node, in which no rule can match.
      if (graph.nodes.size() < 2 || !IsEnabled(pass.name)) continue;
      if (!Rewrite(graph, context.registry, pass.rules(context), pass.name, returned)) continue;
      Prune(graph, context.registry);
    }
    try {
      if (verifies) VerifyOperators(graph, context.registry);
    } catch (const Error& error) {
      throw error.At(Format("after the pass {}", pass.name));
    }
  }
}

}  // namespace

void Recognize(Graph& graph, const Registry& registry, const ValueIds& wrt) {
  // A user's rule must be applied to exactly the nodes that the model has.
  if (registry.has_replaced_gradients()) {
    if (IsDebugging("log"))
      std::fputs("ortt: nothing is recognised: a gradient is replaced\n", stderr);
    return;
  }
  const ValueFacts facts(graph, registry, wrt);
  Run(Phase::kRecognition, graph, {.registry = registry, .facts = &facts});
  for (Node& node : graph.nodes) {
    for (const auto& [name, original] : node.attributes.Bodies()) {
      if (!registry.Get(node.op).body_defaults) continue;
      Graph body = *original;
      Recognize(body, registry, {});
      node.attributes.Set(name, std::make_shared<const Graph>(std::move(body)));
    }
  }
}

void OptimizeFor(const DeviceTraits& device, Graph& graph, const Registry& registry) {
  Run(Phase::kPlanning, graph, {.registry = registry, .device = &device});
}

}  // namespace ortt
