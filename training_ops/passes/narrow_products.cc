#include "training_ops/passes/narrow_products.h"

namespace ortt {
namespace {

// An operand as a value of a half type, and the views that were taken of it once it was widened.
struct Origin {
  ValueId value = kNoValue;
  DType dtype = DType::kUnknown;
  std::vector<const Node*> views;  // The last comes first.
};

class Narrower {
 public:
  Narrower(Graph& graph, const Registry& registry)
      : graph_(graph), registry_(registry), producers_(graph.Producers()) {}

  void Run(const std::function<bool(DType)>& is_fast) && {
    for (Node node : graph_.nodes) {
      if (node.op == "MatMul" && graph_.values[node.outputs[0]].dtype == DType::kFloat32) {
        const Origin a = OriginOf(node.inputs[0]);
        const Origin b = OriginOf(node.inputs[1]);
        if (IsHalf(a.dtype) && a.dtype == b.dtype && is_fast(a.dtype)) {
          node.inputs[0] = Viewed(a);
          node.inputs[1] = Viewed(b);
        }
      }
      nodes_.push_back(std::move(node));
    }
    graph_.nodes = std::move(nodes_);
  }

 private:
  Origin OriginOf(ValueId value) const {
    constexpr size_t kMostViews = 16;  // Each product gets copies of them.
    std::vector<const Node*> views;
    while (producers_[value] >= 0 && views.size() <= kMostViews) {
      const Node& node = graph_.nodes[producers_[value]];
      if (node.op == kBlock || (node.op != "Cast" && !registry_.Get(node.op).view)) break;
      value = node.inputs[0];
      if (node.op == "Cast") return {value, graph_.values[value].dtype, std::move(views)};
      views.push_back(&node);
    }
    return {};
  }

  ValueId Viewed(const Origin& origin) {
    ValueId value = origin.value;
    for (size_t index = origin.views.size(); index-- > 0;) {
      Node& view = nodes_.emplace_back(*origin.views[index]);
      ValueInfo info = graph_.values[view.outputs[0]];
      info.dtype = origin.dtype;
      view.inputs[0] = value;
      value = view.outputs[0] = graph_.AddValue(std::move(info));
    }
    return value;
  }

  Graph& graph_;
  const Registry& registry_;
  std::vector<int> producers_;
  std::vector<Node> nodes_;
};

}  // namespace

void NarrowProducts(Graph& graph, const Registry& registry,
                    const std::function<bool(DType)>& is_fast) {
  Narrower(graph, registry).Run(is_fast);
}

}  // namespace ortt
