#include "training_ops/passes/merge_steps.h"

#include <algorithm>
#include <set>

#include "core/passes/fuse_elementwise.h"

namespace ortt {
namespace {

class StepMerger {
 public:
  StepMerger(Graph& body, std::set<ValueId> zeros)
      : body_(body),
        zeros_(std::move(zeros)),
        producers_(body.Producers()),
        uses_(body.UseCounts()) {}

  void Run() && {
    // From the last, so that a step is not joined with its input after its reader has taken it.
    for (size_t index = body_.nodes.size(); index-- > 0;) {
      const Node& node = body_.nodes[index];
      if (absorbed_.contains(&node)) continue;
      const bool is_float = body_.values[node.outputs[0]].dtype == DType::kFloat32;
      if (!is_float || !(node.op == "Where" ? MergeMask(node) : MergeArithmetic(node)))
        merged_.push_back(node);
    }
    body_.nodes.assign(merged_.rbegin(), merged_.rend());
  }

 private:
  // The step that writes `value`, if nothing else reads that.
  const Node* Only(ValueId value) const {
    return producers_[value] < 0 || uses_[value] != 1 ? nullptr : &body_.nodes[producers_[value]];
  }

  const Node* Comparison(ValueId value, const std::string& op) const {
    const Node* node = Only(value);
    return node && node->op == op && body_.values[node->inputs[0]].dtype == DType::kFloat32
               ? node
               : nullptr;
  }

  bool Join(std::string op, const Node& first, ValueId third, ValueId output) {
    absorbed_.insert(&first);
    merged_.push_back({std::move(op), {first.inputs[0], first.inputs[1], third}, {output}});
    return true;
  }

  bool MergeArithmetic(const Node& node) {
    static const std::set<std::string> pairs = {"MulAdd", "MulMul", "SubMul",
                                                "AddMul", "AddAdd", "MaxMin"};
    // Which operand of Min comes first decides between 0 and -0.
    for (size_t side = 0; side < (node.op == "Min" ? 1 : 2) && node.inputs.size() == 2; ++side) {
      const Node* first = Only(node.inputs[side]);
      if (!first || !pairs.contains(first->op + node.op)) continue;
      return Join(first->op + node.op, *first, node.inputs[1 - side], node.outputs[0]);
    }
    return false;
  }

  // The gradients of Relu and HardTanh, without their tiles of bools.
  bool MergeMask(const Node& node) {
    const ValueId condition = node.inputs[0], yes = node.inputs[1], no = node.inputs[2];
    if (const Node* test = Comparison(condition, "LessOrEqual"); test && zeros_.contains(yes)) {
      return Join("DropIfLessOrEqual", *test, no, node.outputs[0]);
    }
    if (!zeros_.contains(no)) return false;
    if (const Node* test = Comparison(condition, "Less"))
      return Join("KeepIfLess", *test, yes, node.outputs[0]);
    const Node* both = Only(condition);
    if (!both || both->op != "And") return false;
    const Node* first = Comparison(both->inputs[0], "Less");
    const Node* second = Comparison(both->inputs[1], "Less");
    if (!first || !second) return false;
    absorbed_.insert(both);
    const ValueId between = body_.AddValue(ValueInfo(body_.values[node.outputs[0]]));
    return Join("KeepIfLess", *second, between, node.outputs[0]) &&
           Join("KeepIfLess", *first, yes, between);
  }

  Graph& body_;
  std::set<ValueId> zeros_;
  std::vector<int> producers_, uses_;
  std::set<const Node*> absorbed_;
  std::vector<Node> merged_;  // In reverse.
};

bool IsPlusZero(const Tensor& constant) {
  return constant && constant.count() == 1 && constant.dtype() == DType::kFloat32 &&
         constant.ToBytes() == std::string(4, 0);
}

}  // namespace

void MergeSteps(Graph& graph) {
  for (Node& node : graph.nodes) {
    if (node.op != kFusedElementwise) continue;
    Graph body = *node.attributes.Get<Subgraph>("body");
    std::set<ValueId> zeros;
    for (size_t index = 0; index < node.inputs.size(); ++index) {
      if (IsPlusZero(graph.values[node.inputs[index]].constant)) zeros.insert(body.inputs[index]);
    }
    StepMerger(body, std::move(zeros)).Run();
    node.attributes.Set("body", std::make_shared<const Graph>(std::move(body)));
  }
}

}  // namespace ortt
