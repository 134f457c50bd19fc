#include "core/autodiff/sweep.h"

#include "core/passes/prune.h"

namespace ortt {
namespace {

// Whether the input at `index` of an element-wise call may have been broadcast against another.
bool MayBeBroadcast(const Call& call, size_t index) {
  for (size_t other = 0; other < call.inputs.size(); ++other) {
    if (!call[other] || call[other].id() == call[index].id()) continue;
    const Tensor* constant = call[other].constant();
    if (!constant || !constant->shape().empty()) return true;
  }
  return false;
}

ValueInfo GradientInfo(const ValueInfo& primal) {
  return {.name = primal.name + "_grad",
          .dtype = primal.dtype,
          .declared_shape = primal.declared_shape};
}

class Sweeper {
 public:
  Sweeper(Builder& builder, const Gradients& seeds)
      : builder_(builder), glue_(builder.registry().glue()) {
    for (const auto& [value, gradient] : seeds) terms_[value].push_back(gradient);
  }

  void Reverse(const Node& node, const std::vector<bool>& needs) {
    builder_.set_node_name(node.name + "_grad");
    Backward backward{builder_.CallOf(node)};
    bool reached = false;
    for (const ValueId value : node.outputs) {
      backward.outputs.push_back(builder_.Get(value));
      backward.gradients.push_back(glue_.accumulate(terms_[value]));
      reached |= !!backward.gradients.back();
      terms_.erase(value);
    }
    if (!reached) return;
    backward.needs = needs;
    backward.x = backward[0];
    backward.y = backward.outputs[0];
    backward.dy = backward.gradients[0];

    const OpDef& def = builder_.registry().Get(node.op);
    if (!def.gradient) Fail<ErrorKind::kUnsupported>("{} has no gradient", node.op);
    const Values results = def.gradient(backward);
    for (size_t index = 0; index < needs.size(); ++index) {
      if (!needs[index]) continue;
      ORTT_CHECK(index < results.size() && results[index], "input {} has no gradient rule", index);
      Value gradient = results[index];
      ORTT_CHECK(gradient.dtype() == backward[index].dtype(),
                 "the gradient of input {} has the type {}", index, Name(gradient.dtype()));
      if (def.elementwise && MayBeBroadcast(backward, index)) {
        gradient = glue_.unbroadcast(gradient, backward[index]);
      }
      terms_[node.inputs[index]].push_back(gradient);
    }
  }

  Gradients Finish() {
    Gradients gradients;
    for (const auto& [value, terms] : terms_) {
      builder_.set_node_name(builder_.graph().values[value].name + "_grad");
      gradients[value] = glue_.accumulate(terms);
    }
    return gradients;
  }

 private:
  Builder& builder_;
  const Glue& glue_;
  std::map<ValueId, Values> terms_;
};

}  // namespace

Gradients Sweep(Builder& builder, const Activity& activity, DimsView indices,
                const Gradients& seeds) {
  Sweeper sweeper(builder, seeds);
  for (auto index = indices.rbegin(); index != indices.rend(); ++index) {
    if (activity.Needs(*index).empty()) continue;
    const Node node = builder.graph().nodes[*index];  // A copy, since the rule appends nodes.
    try {
      sweeper.Reverse(node, activity.Needs(*index));
    } catch (const Error& error) {
      throw error.At("the gradient of " + Describe(builder.graph(), node));
    }
  }
  return sweeper.Finish();
}

Value GradientOrZeros(const Gradients& gradients, Value value) {
  const auto entry = gradients.find(value.id());
  if (entry != gradients.end() && entry->second) return entry->second;
  return value.builder().registry().glue().zeros(value, value);
}

Value DeclareGradient(Builder& builder, ValueId value) {
  return builder.Get(builder.graph().AddValue(GradientInfo(builder.graph().values[value])));
}

Graph AppendBackward(Graph graph, const Registry& registry, const ValueIds& wrt,
                     const ValueIds& outputs) {
  const Activity activity(graph, registry, wrt, outputs);
  Expander builder(registry, graph);
  Gradients seeds;
  for (const ValueId value : outputs) {
    ORTT_CHECK(!seeds.contains(value), "the output '{}' is named twice", graph.values[value].name);
    seeds[value] = DeclareGradient(builder, value);
    graph.inputs.push_back(seeds[value].id());
  }
  const Gradients gradients = Sweep(builder, activity, Iota(std::ssize(graph.nodes)), seeds);
  for (const ValueId value : wrt) {
    ValueInfo info = GradientInfo(graph.values[value]);
    if (const auto& shape = graph.values[value].shape) {
      info.declared_shape.emplace(shape->begin(), shape->end());
    }
    builder.set_node_name(info.name);
    const Value result =
        Op(registry.glue().identity, {GradientOrZeros(gradients, builder.Get(value))});
    graph.values[result.id()] = std::move(info);
    graph.outputs.push_back(result.id());
  }
  Prune(graph, registry);
  return graph;
}

}  // namespace ortt
