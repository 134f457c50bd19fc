#include "training_ops/passes/autocast.h"

#include <algorithm>
#include <array>
#include <map>

#include "core/passes/prune.h"
#include "training_ops/definitions/packed_weights.h"
#include "training_ops/definitions/projected_loss.h"
#include "training_ops/passes/rules.h"

namespace ortt {
namespace {

constexpr const char* kOutputLayer = "ortt::ProjectedCrossEntropy";

constexpr auto kMultiplying =
    std::to_array<std::string_view>({"MatMul", "Einsum", "Conv", "ConvTranspose", "ortt::Attention",
                                     "ortt::GeneralAttention", kOutputLayer});

// The inputs that are multiplied, with any bias. Later ones are scales, masks and labels.
std::span<ValueId> OperandsOf(Node& node) {
  const std::span inputs(node.inputs);
  return node.op == "Einsum" ? inputs : inputs.first(std::min<size_t>(inputs.size(), 3));
}

Value Rounded(Value x) { return Cast(Cast(x, DType::kBFloat16), DType::kFloat32); }

class Rounder : Builder {
 public:
  using Builder::Builder;

  void Run() && {
    for (Node& node : std::exchange(graph().nodes, {})) {
      set_node_name(node.name);
      for (const auto& [name, original] : node.attributes.Bodies()) {
        if (!registry().Get(node.op).body_defaults) continue;
        Graph body = *original;
        Autocast(body, registry());
        node.attributes.Set(name, std::make_shared<const Graph>(std::move(body)));
      }
      if (ShouldRound(node)) {
        AppendRounded(std::move(node));
      } else {
        Trace(node);
        graph().nodes.push_back(std::move(node));
      }
    }
  }

 private:
  enum class Origin {
    kOther,
    // It is arithmetic on integers and single numbers, as the positions of a rotary embedding are.
    // bfloat16 cannot count past 256.
    kIntegers,
    kPacked,  // Quantised weights, which a product reads in place unless a cast is in between.
  };

  Origin OriginOf(ValueId value) const {
    const auto found = origins_.find(value);
    return found == origins_.end() ? Origin::kOther : found->second;
  }

  bool ShouldRound(Node& node) {
    if (std::ranges::count(kMultiplying, node.op) == 0) return false;
    if (node.op == "Einsum" && node.inputs.size() < 2) return false;
    return std::ranges::all_of(OperandsOf(node), [&](ValueId value) {
      return value == kNoValue ||
             (Get(value).dtype() == DType::kFloat32 && OriginOf(value) != Origin::kIntegers &&
              OriginOf(value) != Origin::kPacked);
    });
  }

  // Notes where the result of a node that stays as it is comes from.
  void Trace(const Node& node) {
    const OpDef& def = registry().Get(node.op);
    const auto is_integral = [&](ValueId value) {
      return value == kNoValue || !IsFloat(Get(value).dtype()) || KnownScalar(Get(value)) ||
             OriginOf(value) == Origin::kIntegers;
    };
    Origin origin = Origin::kOther;
    if (node.op == kDequantize) {
      origin = Origin::kPacked;
    } else if (def.reads_shape_only || std::ranges::all_of(node.inputs, is_integral)) {
      origin = Origin::kIntegers;
    } else if (def.rearranges || def.copies) {
      origin = OriginOf(node.inputs[0]);
    }
    for (const ValueId value : node.outputs) origins_[value] = origin;
    if (node.op == "Transpose") transposes_.emplace(node.outputs[0], node);
  }

  // Each value is rounded once. A weight is rounded before it is transposed, so that the cast keeps
  // its layout, and so does its gradient.
  ValueId Operand(ValueId value) {
    if (value == kNoValue) return value;
    if (const auto earlier = rounded_.find(value); earlier != rounded_.end())
      return earlier->second;
    const auto transpose = transposes_.find(value);
    if (transpose == transposes_.end()) return rounded_[value] = Rounded(Get(value)).id();
    const Node& node = transpose->second;
    return rounded_[value] = Op(node.op, {Get(Operand(node.inputs[0]))}, node.attributes).id();
  }

  void AppendRounded(Node node) {
    for (ValueId& value : OperandsOf(node)) value = Operand(value);
    // Its result is the loss. It rounds the logits itself.
    if (node.op == kOutputLayer) {
      node.attributes.Set(kInBFloat16, 1);
      graph().nodes.push_back(std::move(node));
      return;
    }
    const ValueId exact = graph().AddValue({"", DType::kFloat32});
    const ValueId result = std::exchange(node.outputs[0], exact);
    graph().nodes.push_back(std::move(node));
    Rounded(Get(exact));
    graph().nodes.back().outputs[0] = result;
  }

  std::map<ValueId, Origin> origins_;
  std::map<ValueId, Node> transposes_;  // By their results.
  std::map<ValueId, ValueId> rounded_;
};

// A linear layer rounds once, after its bias, which can then join the product's kernel.
Rule BiasBeforeRounding() {
  const Pattern bias = Pattern::Satisfying("a stored vector", [](Value x) {
    const auto& declared = x.builder().graph().values[x.id()].declared_shape;
    return x.constant() ? x.rank() == 1 : declared && declared->size() == 1;
  });
  const auto as_in_gemm = [](const Pattern& x) { return Either(x * Number(1), x); };
  const Pattern product = Apply("MatMul"), half = Apply("Cast", product);
  return {
      .pattern = as_in_gemm(Apply("Cast", half)) + as_in_gemm(bias),
      .conditions = {HasType(product, DType::kFloat32, "the product is float32"),
                     HasType(half, DType::kBFloat16, "it is rounded to bfloat16"),
                     HasType(bias, DType::kFloat32, "the bias is float32")},
      .replacement = [=](M m) { return Rounded(m[product] + Rounded(m[bias])); },
  };
}

// One product's result needs no second rounding as the next one's operand.
Rule RoundingOnce(const Registry& registry) {
  const Pattern first, wide = Viewed(registry, Apply("Cast", first));
  const Pattern second = Apply("Cast", wide), result = Apply("Cast", second);
  return {
      .pattern = result,
      .conditions = {HasType(first, DType::kBFloat16, "the value comes from bfloat16"),
                     HasType(wide, DType::kFloat32, "it is widened to float32"),
                     HasType(second, DType::kBFloat16, "it is rounded to bfloat16"),
                     HasType(result, DType::kFloat32, "it is widened again")},
      .replacement = [=](M m) { return Unary("Identity", m[wide]); },
      .may_share = true,
  };
}

}  // namespace

void Autocast(Graph& graph, const Registry& registry) {
  Rounder(registry, graph).Run();
  Rewrite(graph, registry, {BiasBeforeRounding(), RoundingOnce(registry)}, "autocast");
  Prune(graph, registry);
}

}  // namespace ortt
