#include "core/runtime/specialize.h"

#include <algorithm>
#include <map>

#include "core/graph/analysis.h"
#include "core/passes/prune.h"
#include "core/runtime/specializer.h"
#include "core/tensor/dense.h"

namespace ortt {
namespace {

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

// A repeat, specialised for some shapes.
struct Block {
  Subgraph body;
  std::vector<size_t> inputs;      // Which of the repeat's inputs the body takes.
  std::vector<ValueInfo> outputs;  // All the repeat's outputs. The body has the non-constant ones.
};

// Translates the nodes of a source graph into a specialised graph.
class Translation {
 public:
  Translation(const Graph& source, const std::vector<bool>& is_size, const Target& target)
      : source_(source), is_size_(is_size), target_(target), mapped_(source.values.size()) {}

  void AddInput(ValueId value, const Tensor& tensor) {
    const ValueInfo& info = source_.values[value];
    result_.inputs.push_back(result_.AddValue({info.name, info.dtype}));
    if (!tensor) return;
    result_.values.back().shape = tensor.shape();
    result_.values.back().is_donated = info.is_donated;
    // A size is copied, since a plan must not hold on to the memory of the run that made it.
    mapped_[value] = is_size_[value] || (target_.device->memory() && IsSavedShape(info, tensor))
                         ? builder_.Constant(CopyOf(tensor))
                         : builder_.Get(result_.inputs.back());
  }

  void AddNodes(int first, int end) {
    for (int index = first; index < end; ++index)
      AddNode(source_.nodes[index], source_.nodes[index].name);
  }

  void AddRepeat(const Repeat& repeat) {
    const Block& block = BlockFor(repeat);
    if (block.body->outputs.empty()) return AddNodes(repeat.first_node, repeat.end_node);
    Node node{kBlock};
    for (const size_t index : block.inputs) node.inputs.push_back(Find(repeat.inputs[index]).id());
    for (size_t index = 0; index < repeat.outputs.size(); ++index) {
      const ValueInfo& info = block.outputs[index];
      if (info.constant) {
        mapped_[repeat.outputs[index]] = builder_.Constant(info.constant);
      } else if (info.shape) {
        node.outputs.push_back(result_.AddValue(info));
        mapped_[repeat.outputs[index]] = builder_.Get(node.outputs.back());
      }
    }
    node.attributes.Set("body", block.body);
    node.attributes.Set("names", NamesIn(repeat));
    result_.nodes.push_back(std::move(node));
  }

  Graph Finish() && {
    for (const ValueId value : source_.outputs) result_.outputs.push_back(Find(value).id());
    Prune(result_, target_.registry);
    return std::move(result_);
  }

 private:
  Value Find(ValueId value) {
    if (value == kNoValue) return {};
    if (const Tensor& constant = source_.values[value].constant; constant && !mapped_[value]) {
      mapped_[value] = builder_.Constant(constant);
    }
    return mapped_[value];
  }

  void AddNode(const Node& node, const std::string& name) {
    Call call{&builder_, node.op, {}, node.attributes, static_cast<int>(node.outputs.size())};
    for (const ValueId value : node.inputs) call.inputs.push_back(Find(value));
    if (IsAbsent(node, call, target_.registry.Get(node.op))) return;
    builder_.set_node_name(name);
    builder_.set_must_fold(
        std::ranges::any_of(node.outputs, [&](ValueId value) { return is_size_[value]; }));
    try {
      const Values outputs = builder_.Emit(call);
      ORTT_CHECK(outputs.size() >= node.outputs.size(), "it has too many outputs");
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        // Later segments trust the type that the graph gives.
        const DType expected = source_.values[node.outputs[i]].dtype;
        ORTT_CHECK(outputs[i].dtype() == expected, "its inputs' types give {} instead of {}",
                   Name(outputs[i].dtype()), Name(expected));
        mapped_[node.outputs[i]] = outputs[i];
      }
    } catch (const Error& error) {
      throw error.At(Describe(result_, {node.op, IdsOf(call.inputs), {}, {}, node.name}));
    }
  }

  std::vector<std::string> NamesIn(const Repeat& repeat) const {
    std::vector<std::string> names;
    names.reserve(repeat.end_node - repeat.first_node);
    for (int index = repeat.first_node; index < repeat.end_node; ++index)
      names.push_back(source_.nodes[index].name);
    return names;
  }

  const Block& BlockFor(const Repeat& repeat) {
    enum : int8_t { kIsAbsent = -1, kIsConstant = -2 };
    Dims key = {repeat.kind};
    for (const ValueId value : repeat.inputs) {
      if (const Value input = Find(value); !input || input.constant()) {
        key.insert(key.end(), {input ? kIsConstant : kIsAbsent, input.id()});
      } else {
        const Dims& shape = result_.shape(input.id());
        key.push_back(std::ssize(shape));
        key.insert(key.end(), shape.begin(), shape.end());
      }
    }
    Block& block = blocks_[key];
    if (!block.body) block = Translation(source_, is_size_, target_).MakeBlock(repeat, *this);
    return block;
  }

  Block MakeBlock(const Repeat& repeat, Translation& outer) && {
    for (const ValueId value : repeat.inputs) {
      const Value input = outer.Find(value);
      if (!input) continue;
      mapped_[value] = input.constant()
                           ? builder_.Constant(*input.constant())
                           : builder_.Get(result_.AddValue(outer.result_.values[input.id()]));
      if (!input.constant()) result_.inputs.push_back(mapped_[value].id());
    }
    for (int index = repeat.first_node; index < repeat.end_node; ++index)
      AddNode(source_.nodes[index], std::to_string(index - repeat.first_node));
    Block block;
    for (const ValueId value : repeat.outputs) {
      const Value output = mapped_[value];
      block.outputs.push_back(output ? result_.values[output.id()] : ValueInfo());
      if (output && !output.constant()) result_.outputs.push_back(output.id());
    }
    Prune(result_, target_.registry);
    target_.device->Optimize(result_, target_.registry);
    result_.inputs.clear();
    const std::vector<int> uses = result_.UseCounts();
    for (size_t index = 0; index < repeat.inputs.size(); ++index) {
      const Value input = mapped_[repeat.inputs[index]];
      if (!input || input.constant() || uses[input.id()] == 0) continue;
      block.inputs.push_back(index);
      result_.inputs.push_back(input.id());
    }
    block.body = std::make_shared<const Graph>(std::move(result_));
    return block;
  }

  const Graph& source_;
  const std::vector<bool>& is_size_;
  const Target& target_;
  Graph result_;
  Specializer builder_{result_, target_};
  Values mapped_;
  std::map<Dims, Block> blocks_;
};

}  // namespace

bool IsSavedShape(const ValueInfo& info, const Tensor& tensor) {
  return info.holds_sizes && tensor.storage() && !tensor.memory() &&
         tensor.count() <= kMostElementsToCompare;
}

Graph Specialize(const Graph& graph, std::span<const Tensor> inputs, const Target& target,
                 std::span<const Repeat> repeats) {
  const std::vector<bool> is_size = FindSizeValues(graph, target.registry);
  Translation translation(graph, is_size, target);
  for (size_t index = 0; index < inputs.size(); ++index)
    translation.AddInput(graph.inputs[index], inputs[index]);
  int next = 0;
  for (const Repeat& repeat : repeats) {
    translation.AddNodes(std::exchange(next, repeat.end_node), repeat.first_node);
    translation.AddRepeat(repeat);
  }
  translation.AddNodes(next, static_cast<int>(graph.nodes.size()));
  return std::move(translation).Finish();
}

}  // namespace ortt
