#include "core/runtime/specialize.h"

#include <algorithm>
#include <map>

#include "core/passes/prune.h"
#include "core/tensor/dense.h"

namespace ortt {
namespace {

// Larger constants are computed on each run, so that cached plans stay small.
constexpr int64_t kMostElementsToFold = 16384;
constexpr int64_t kMostElementsToShare = 16;

class Specializer final : public Builder {
 public:
  Specializer(Graph& graph, const Target& target)
      : Builder(target.registry, graph), target_(target) {}

  void set_must_fold(bool must_fold) { must_fold_ = must_fold; }

  // Equal small constants are one value, so that the nodes which read them can merge.
  Value Constant(Tensor tensor) override {
    if (tensor.count() > kMostElementsToShare) return Builder::Constant(std::move(tensor));
    Value& value = constants_[{tensor.dtype(), tensor.shape(), tensor.ToBytes()}];
    if (!value) value = Builder::Constant(std::move(tensor));
    return value;
  }

  Values Emit(const Call& call) override {
    const OpDef& def = registry().Get(call.op);
    if (def.expand) {
      if (Values expanded = def.expand(call); !expanded.empty()) return expanded;
    }
    if (NeedsWidening(def, call)) return InFloat32(def, call);
    const std::vector<Dims> shapes = def.shapes ? def.shapes(call) : std::vector<Dims>();
    if (def.simplify) {
      if (Values simpler = def.simplify(call); !simpler.empty()) return simpler;
    }
    int64_t elements = 0;
    for (const Dims& shape : shapes) elements += Product(shape);
    if (elements == 0 && !shapes.empty()) return Empties(def, call, shapes);
    if (def.view) {
      if (const Value folded = FoldView(def, call, shapes[0])) return {folded};
    } else if (!DeviceFor(def).Takes(call)) {
      if (def.lower) return def.lower(call);
      if (!target_.cpu->Takes(call)) {
        Fail<ErrorKind::kUnsupported>("there is no {} kernel for these inputs", call.op);
      }
    }

    auto& earlier = emitted_[{call.op, IdsOf(call.inputs)}];
    for (const auto& [attributes, outputs] : earlier) {
      if (attributes == call.attributes) return outputs;
    }
    Values outputs = Append(call, shapes);
    const auto is_cheap = [&](int64_t count) { return must_fold_ || count <= kMostElementsToFold; };
    const bool is_foldable = std::ranges::all_of(call.inputs, [&](Value input) {
      return !input || (input.constant() && is_cheap(input.constant()->count()));
    });
    if (is_foldable && !def.has_effects && is_cheap(elements) &&
        (def.view || target_.cpu->Takes(call))) {
      FoldLastNode();
    }
    earlier.emplace_back(call.attributes, outputs);
    return outputs;
  }

 private:
  // Sizes are worked out on the CPU. A device sees element-wise nodes only once they are fused.
  const Device& DeviceFor(const OpDef& def) const {
    return must_fold_ || def.elementwise || def.prefers_cpu ? *target_.cpu : *target_.device;
  }

  bool NeedsWidening(const OpDef& def, const Call& call) const {
    const bool has_half = std::any_of(call.inputs.begin(), call.inputs.end(),
                                      [](Value input) { return input && IsHalf(input.dtype()); });
    return has_half && !def.rearranges && !def.reads_shape_only && !target_.cpu->Takes(call);
  }

  Values InFloat32(const OpDef& def, const Call& call) {
    const auto cast = [](Value x, DType to) {
      return x.dtype() == to ? x : Op("Cast", {x}, {{"to", static_cast<int64_t>(to)}});
    };
    Call wide = call;
    for (Value& input : wide.inputs) {
      if (input && IsHalf(input.dtype())) input = cast(input, DType::kFloat32);
    }
    Values outputs = Emit(wide);
    for (int i = 0; i < std::ssize(outputs); ++i)
      outputs[i] = cast(outputs[i], def.OutputType(call, i));
    return outputs;
  }

  Values Append(Call call, const std::vector<Dims>& shapes) {
    call.output_count = static_cast<int>(shapes.size());
    Values outputs = Builder::Emit(call);
    for (size_t i = 0; i < shapes.size(); ++i) graph().values[outputs[i].id()].shape = shapes[i];
    return outputs;
  }

  Values Empties(const OpDef& def, const Call& call, const std::vector<Dims>& shapes) {
    Values outputs;
    for (int i = 0; i < std::ssize(shapes); ++i) {
      outputs.push_back(Constant(Tensor::Empty(def.OutputType(call, i), shapes[i])));
    }
    return outputs;
  }

  // The result of a view that changes nothing, or that views a constant.
  Value FoldView(const OpDef& def, const Call& call, const Dims& shape) {
    const Layout plain = Layout::RowMajor(call[0].dtype(), call[0].shape());
    if (shape == plain.shape && def.view(call, plain, shape).value().layout.IsRowMajor()) {
      return call[0];
    }
    const Tensor* constant = call[0].constant();
    const auto view = constant ? def.view(call, constant->layout(), shape) : std::nullopt;
    return view ? Constant(constant->Viewed(*view)) : Value();
  }

  void FoldLastNode() {
    const Node node = std::move(graph().nodes.back());
    graph().nodes.pop_back();
    GraphExtractor extractor(graph());
    extractor.AddNode(node);
    ValueIds no_inputs;
    Graph alone = extractor.Finish(no_inputs, node.outputs);
    target_.cpu->Optimize(alone, registry());
    const std::vector ownership(node.outputs.size(), Ownership::kOwned);
    const Tensors results = MakePlan(std::move(alone), {}, ownership, target_.OnCpu())
                                .Run({}, HeapAllocator(), nullptr);
    for (size_t i = 0; i < results.size(); ++i)
      graph().values[node.outputs[i]].constant = results[i];
  }

  const Target& target_;
  bool must_fold_ = false;
  std::map<std::tuple<DType, Dims, std::string>, Value> constants_;
  std::map<std::pair<std::string, ValueIds>, std::vector<std::pair<Attributes, Values>>> emitted_;
};

// Whether the call reads an absent value that it cannot do without.
bool IsAbsent(const Node& node, const Call& call, const OpDef& def) {
  const size_t required = def.optional_gradients_from.value_or(node.inputs.size());
  for (size_t index = 0; index < std::min(required, node.inputs.size()); ++index) {
    if (node.inputs[index] != kNoValue && !call[index]) return true;
  }
  for (size_t index = required; index < node.inputs.size(); ++index) {
    if (call[index]) return false;
  }
  return def.optional_gradients_from.has_value();
}

}  // namespace

std::vector<bool> FindSizeValues(const Graph& graph, const Registry& registry) {
  std::vector<bool> is_size(graph.values.size());
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const OpDef& def = registry.Get(node->op);
    const bool folds =
        !def.reads_shape_only && std::any_of(node->outputs.begin(), node->outputs.end(),
                                             [&](ValueId value) { return is_size[value]; });
    for (int index = 0; index < std::ssize(node->inputs); ++index) {
      if (node->inputs[index] == kNoValue) continue;
      if (folds || def.IsSizeInput(index)) is_size[node->inputs[index]] = true;
    }
  }
  return is_size;
}

Graph Specialize(const Graph& graph, std::span<const Tensor> inputs, const Target& target) {
  const std::vector<bool> is_size = FindSizeValues(graph, target.registry);
  Graph result;
  Specializer builder(result, target);
  Values mapped(graph.values.size());
  for (size_t index = 0; index < inputs.size(); ++index) {
    const ValueId value = graph.inputs[index];
    const Tensor& tensor = inputs[index];
    result.inputs.push_back(result.AddValue({graph.values[value].name, graph.values[value].dtype}));
    if (!tensor) continue;
    result.values.back().shape = tensor.shape();
    result.values.back().is_donated = graph.values[value].is_donated;
    // A size is copied, since a plan must not hold on to the memory of the run that made it.
    mapped[value] =
        is_size[value] ? builder.Constant(CopyOf(tensor)) : builder.Get(result.inputs.back());
  }
  const auto find = [&](ValueId value) {
    if (value == kNoValue) return Value();
    if (const Tensor& constant = graph.values[value].constant; constant && !mapped[value]) {
      mapped[value] = builder.Constant(constant);
    }
    return mapped[value];
  };

  for (const Node& node : graph.nodes) {
    Call call{&builder, node.op, {}, node.attributes, static_cast<int>(node.outputs.size())};
    for (const ValueId value : node.inputs) call.inputs.push_back(find(value));
    if (IsAbsent(node, call, target.registry.Get(node.op))) continue;
    builder.set_node_name(node.name);
    builder.set_must_fold(std::any_of(node.outputs.begin(), node.outputs.end(),
                                      [&](ValueId value) { return is_size[value]; }));
    try {
      const Values outputs = builder.Emit(call);
      ORTT_CHECK(outputs.size() >= node.outputs.size(), "it has too many outputs");
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        // Later segments trust the type that the graph gives.
        const DType expected = graph.values[node.outputs[i]].dtype;
        ORTT_CHECK(outputs[i].dtype() == expected, "its inputs' types give {} instead of {}",
                   Name(outputs[i].dtype()), Name(expected));
        mapped[node.outputs[i]] = outputs[i];
      }
    } catch (const Error& error) {
      throw error.At(Describe(result, {node.op, IdsOf(call.inputs), {}, {}, node.name}));
    }
  }
  for (const ValueId value : graph.outputs) result.outputs.push_back(find(value).id());
  Prune(result, target.registry);
  return result;
}

}  // namespace ortt
