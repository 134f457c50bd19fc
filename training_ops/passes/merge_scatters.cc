#include "training_ops/passes/merge_scatters.h"

#include <algorithm>

namespace ortt {
namespace {

// A slice with step 1 along one axis.
struct Band {
  int64_t axis, begin, end;

  bool IsApartFrom(const Band& other) const {
    return axis == other.axis && (end <= other.begin || other.end <= begin);
  }
};

class Merger {
 public:
  explicit Merger(Graph& graph)
      : graph_(graph), producers_(graph.Producers()), uses_(graph.UseCounts()) {}

  void Run() {
    for (Node& node : graph_.nodes) {
      if (node.op == "Add" && graph_.shape(node.inputs[0]) == graph_.shape(node.inputs[1])) {
        if (!TryMerge(node, node.inputs[0], node.inputs[1])) {
          TryMerge(node, node.inputs[1], node.inputs[0]);
        }
      }
    }
  }

 private:
  bool TryMerge(Node& add, ValueId base, ValueId scattered) const {
    const Node* scatter = Producer(scattered);
    if (!scatter || uses_[scattered] != 1 || !IsZeros(scatter->inputs[0])) return false;
    const bool adds =
        scatter->op == "ortt::IndexPut" && scatter->attributes.Int("accumulate", 0) != 0;
    if (!adds && !IsZeroUnder(base, BandOf(scatter))) return false;
    Node merged = *scatter;
    merged.inputs[0] = base;
    merged.outputs = add.outputs;
    add = std::move(merged);
    return true;
  }

  const Node* Producer(ValueId value) const {
    return producers_[value] < 0 ? nullptr : &graph_.nodes[producers_[value]];
  }

  bool IsZeros(ValueId value) const {
    const Tensor& constant = graph_.values[value].constant;
    if (!constant) return false;
    const Dims strides = constant.layout().BroadcastStrides(constant.shape());
    return std::all_of(strides.begin(), strides.end(), [](int64_t s) { return s == 0; }) &&
           constant.Viewed({Layout::RowMajor(constant.dtype(), {})}).ToScalar() == 0;
  }

  std::optional<Band> BandOf(const Node* node) const {
    if (!node || node->op != "ortt::SliceScatter") return std::nullopt;
    const auto list = [&](size_t index, int64_t fallback) {
      const bool given = index < node->inputs.size() && node->inputs[index] != kNoValue;
      return given ? graph_.values[node->inputs[index]].constant.ToIntegers() : Dims{fallback};
    };
    if (list(2, 0).size() != 1 || list(5, 1) != Dims{1}) return std::nullopt;
    const Dims& shape = graph_.shape(node->inputs[0]);
    const int64_t axis = NormalizeAxis(list(4, 0)[0], std::ssize(shape));
    const int64_t start = list(2, 0)[0];
    const int64_t begin = start < 0 ? std::max<int64_t>(start + shape[axis], 0) : start;
    return Band{axis, begin, begin + graph_.shape(node->inputs[1])[axis]};
  }

  // Whether `value` is zeros with only other bands written into it.
  bool IsZeroUnder(ValueId value, const std::optional<Band>& band) const {
    if (!band) return false;
    for (; !IsZeros(value); value = Producer(value)->inputs[0]) {
      const std::optional<Band> written = BandOf(Producer(value));
      if (!written || !written->IsApartFrom(*band)) return false;
    }
    return true;
  }

  Graph& graph_;
  std::vector<int> producers_;
  std::vector<int> uses_;
};

}  // namespace

void MergeScatters(Graph& graph) { Merger(graph).Run(); }

}  // namespace ortt
