#include "training_ops/passes/store_halves.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/passes/prune.h"
#include "training_ops/definitions/products.h"

namespace ortt {
namespace {

enum class Conversion {
  kNone,
  kCopies,  // Each result is one of the input's elements, so it has their type.
  kEach,    // Each operand and each result may have any float type.
  kAll,     // They may all have the same half type.
};

Conversion ConversionOf(const std::string& op) {
  using enum Conversion;
  static const std::map<std::string, Conversion> conversions = {{"Concat", kCopies},
                                                                {"Gather", kCopies},
                                                                {"MaxPool", kCopies},
                                                                {"ortt::SliceScatter", kCopies},
                                                                {"ortt::Unfold", kCopies},
                                                                {"LogSoftmax", kEach},
                                                                {"Softmax", kEach},
                                                                {"ortt::Attention", kEach},
                                                                {"ortt::AttentionGrad", kEach},
                                                                {"ortt::CrossEntropy", kEach},
                                                                {"ortt::CrossEntropyGrad", kEach},
                                                                {"ortt::Fold", kEach},
                                                                {"ortt::MaxPoolGrad", kEach},
                                                                {"Conv", kAll},
                                                                {"ortt::ConvGradInput", kAll},
                                                                {"ortt::ConvGradWeight", kAll},
                                                                {kFusedMatMul, kAll}};
  const auto found = conversions.find(op);
  return found == conversions.end() ? kNone : found->second;
}

class HalfStorage {
 public:
  HalfStorage(Graph& graph, const Registry& registry, const DeviceTraits& device)
      : graph_(graph), registry_(registry), device_(device), builder_(registry, graph) {}

  void Run() && {
    for (Node& node : std::exchange(graph_.nodes, {})) DelayWidening(std::move(node));
    for (ValueId& value : graph_.outputs) value = Resolved(value);
    Prune(graph_, registry_);
    RoundEarly();
    ConvertInKernels();
    Prune(graph_, registry_);
  }

 private:
  DType TypeOf(ValueId value) const { return graph_.values[value].dtype; }

  bool Widens(const Node& node) const {
    return node.op == "Cast" && IsHalf(TypeOf(node.inputs[0])) &&
           TypeOf(node.outputs[0]) == DType::kFloat32;
  }
  bool Rounds(const Node& node) const {
    return node.op == "Cast" && TypeOf(node.inputs[0]) == DType::kFloat32 &&
           IsHalf(TypeOf(node.outputs[0]));
  }

  // A convolution would have been lowered, unless the device or torch had a kernel for it.
  Conversion Converts(Node node) {
    const Conversion conversion = ConversionOf(node.op);
    const ValueIds wide = std::exchange(node.inputs, Narrowed(node));
    const bool is_product = node.op == kFusedMatMul;  // It reads its halves already.
    if (conversion == Conversion::kNone || (node.inputs == wide && !is_product))
      return Conversion::kNone;
    const bool runs =
        node.op.find("Conv") != std::string::npos || device_.takes(builder_.CallOf(node));
    return runs ? conversion : Conversion::kNone;
  }

  ValueId Retyped(ValueId value, DType dtype) {
    const ValueInfo& info = graph_.values[value];
    return graph_.AddValue({info.name, dtype, info.shape});
  }

  ValueId Resolved(ValueId value) const {
    const auto found = same_.find(value);
    return found == same_.end() ? value : found->second;
  }

  // The node's inputs, with each widened one replaced by its half tensor.
  ValueIds Narrowed(const Node& node) const {
    ValueIds inputs = node.inputs;
    for (ValueId& value : inputs) {
      if (const auto half = halves_.find(value); half != halves_.end()) value = half->second;
    }
    return inputs;
  }

  // The one type of all the floats among `inputs`, if there is one and it is a half type.
  std::optional<DType> SharedHalf(const ValueIds& inputs) const {
    std::set<DType> types;
    for (const ValueId value : inputs) {
      if (value != kNoValue && IsFloat(TypeOf(value))) types.insert(TypeOf(value));
    }
    return types.size() == 1 && IsHalf(*types.begin()) ? std::optional(*types.begin())
                                                       : std::nullopt;
  }

  void DelayWidening(Node node) {
    for (ValueId& value : node.inputs) value = Resolved(value);
    const ValueId result = node.outputs[0];
    const ValueIds narrowed = Narrowed(node);
    if (Rounds(node) && TypeOf(narrowed[0]) == TypeOf(result)) {
      same_[result] = narrowed[0];
      return;
    }
    const bool copies = node.outputs.size() == 1 && narrowed != node.inputs &&
                        (registry_.Get(node.op).view || Converts(node) == Conversion::kCopies);
    if (const std::optional<DType> half = SharedHalf(narrowed); half && copies) {
      const ValueId copy = Retyped(result, *half);
      graph_.nodes.push_back({node.op, narrowed, {copy}, node.attributes, node.name});
      node = {"Cast", {copy}, {result}, {{"to", static_cast<int64_t>(DType::kFloat32)}}, node.name};
    }
    if (Widens(node)) halves_[result] = node.inputs[0];
    graph_.nodes.push_back(std::move(node));
  }

  // Swaps a rounding with the view before it, unless the view leaves elements out or has other
  // readers. Going backwards takes it past a whole row of views.
  void RoundEarly() {
    const std::vector<int> producers = graph_.Producers(), uses = graph_.UseCounts();
    for (size_t index = graph_.nodes.size(); index-- > 0;) {
      Node& cast = graph_.nodes[index];
      if (!Rounds(cast) || producers[cast.inputs[0]] < 0 || uses[cast.inputs[0]] > 1) continue;
      const ValueId between = cast.inputs[0];
      Node& view = graph_.nodes[producers[between]];
      if (!registry_.Get(view.op).view ||
          Product(graph_.shape(view.inputs[0])) != Product(graph_.shape(between)))
        continue;
      graph_.values[between].dtype = TypeOf(cast.outputs[0]);
      graph_.values[between].shape = graph_.shape(view.inputs[0]);
      // x, view, between, cast, y becomes x, cast, between, view, y.
      std::swap(view.inputs[0], cast.inputs[0]);
      std::swap(view.outputs, cast.outputs);
      std::swap(view, cast);
    }
  }

  void ConvertInKernels() {
    const std::vector<int> uses = graph_.UseCounts();
    std::map<ValueId, Node*> roundings;  // By the value that only they read.
    for (Node& node : graph_.nodes) {
      if (Rounds(node) && uses[node.inputs[0]] == 1) roundings[node.inputs[0]] = &node;
    }
    for (Node& node : graph_.nodes) {
      const Conversion conversion = Converts(node);
      if (conversion != Conversion::kEach && conversion != Conversion::kAll) continue;
      const ValueIds narrowed = Narrowed(node);
      if (conversion == Conversion::kAll) {
        const auto rounding = roundings.find(node.outputs[0]);
        if (rounding == roundings.end() ||
            SharedHalf(narrowed) != TypeOf(rounding->second->outputs[0]))
          continue;
      }
      node.inputs = narrowed;
      node.attributes.Set(kIsAdapted, 1);
      for (ValueId& value : node.outputs) {
        // The node writes the cast's result. The cast gets a result that nothing reads, and is
        // pruned.
        if (const auto rounding = roundings.find(value); rounding != roundings.end()) {
          Node& cast = *rounding->second;
          value = cast.outputs[0];
          cast.inputs[0] = value;
          cast.outputs[0] = Retyped(value, TypeOf(value));
        }
      }
    }
  }

  Graph& graph_;
  const Registry& registry_;
  const DeviceTraits& device_;
  Builder builder_;
  std::map<ValueId, ValueId> halves_;  // For a widened value, what it was widened from.
  std::map<ValueId, ValueId> same_;    // For a value that was widened and rounded again.
};

}  // namespace

void StoreHalves(Graph& graph, const Registry& registry, const DeviceTraits& device) {
  HalfStorage(graph, registry, device).Run();
}

}  // namespace ortt
