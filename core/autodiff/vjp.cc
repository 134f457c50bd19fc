#include "core/autodiff/vjp.h"

#include "core/autodiff/sweep.h"

namespace ortt {
namespace {

// Forwards each call to the planner's builder, and records it unchanged. That builder folds, merges
// and lowers nodes, so its own graph no longer shows the dependencies to differentiate.
class Tape final : public Builder {
 public:
  Tape(Builder& planner, Graph& graph) : Builder(planner.registry(), graph), planner_(planner) {}

  Value Import(Value value) {
    if (!value) return {};
    exported_.push_back(value);
    return Get(graph().AddValue(planner_.graph().values[value.id()]));
  }

  Value Export(Value value) const { return value ? exported_[value.id()] : Value(); }

  Value Constant(Tensor tensor) override { return Import(planner_.Constant(std::move(tensor))); }

  Values Emit(const Call& call) override {
    if (const OpDef& def = registry().Get(call.op); def.expand && !def.expands_late) {
      if (Values expanded = def.expand(call); !expanded.empty()) return expanded;
    }
    Call passed = call;
    passed.builder = &planner_;
    for (Value& input : passed.inputs) input = Export(input);
    Values outputs = planner_.Emit(passed);
    outputs.resize(call.output_count);
    for (Value& output : outputs) output = Import(output);
    graph().nodes.push_back({call.op, IdsOf(call.inputs), IdsOf(outputs), call.attributes});
    return outputs;
  }

 private:
  Builder& planner_;
  Values exported_;
};

}  // namespace

Values VectorJacobianProduct(const Call& call, const Decomposition& decomposition, int64_t output,
                             Value gradient, DimsView wrt) {
  Graph graph;
  Tape tape(*call.builder, graph);
  Call taped = call;
  taped.builder = &tape;
  for (Value& input : taped.inputs) input = tape.Import(input);
  const Values results = decomposition(taped);
  ORTT_CHECK(output >= 0 && output < std::ssize(results), "{} has no output {}", call.op, output);
  const Value result = results[output];
  ORTT_CHECK(gradient.shape() == result.shape(), "the gradient must have the shape {}, but has {}",
             ToString(result.shape()), ToString(gradient.shape()));
  const Value seed = tape.registry().glue().cast(tape.Import(gradient), result.dtype());

  Values sources;
  for (const int64_t index : wrt) {
    ORTT_CHECK(taped[index], "{} has no input {}", call.op, index);
    sources.push_back(taped[index]);
  }
  const Activity activity(graph, tape.registry(), IdsOf(sources), {result.id()});
  const Gradients found =
      Sweep(tape, activity, Iota(std::ssize(graph.nodes)), {{result.id(), seed}});
  Values gradients;
  for (const Value& source : sources) {
    gradients.push_back(tape.Export(GradientOrZeros(found, source)));
  }
  return gradients;
}

}  // namespace ortt
