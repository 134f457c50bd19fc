#include "training_ops/passes/merge_scatters.h"

#include <algorithm>
#include <set>
#include <unordered_map>

namespace ortt {
namespace {

// A slice with step 1 along one axis.
struct Band {
  int64_t axis, begin, end;

  // Neither of two bands is before the other when they have elements in common.
  bool operator<(const Band& other) const { return axis == other.axis && end <= other.begin; }
};

class ScatterMerger {
 public:
  explicit ScatterMerger(Graph& graph)
      : graph_(graph), producers_(graph.Producers()), uses_(graph.UseCounts()) {}

  void Run() {
    for (Node& node : graph_.nodes) {
      if (node.op == "Add" && graph_.shape(node.inputs[0]) == graph_.shape(node.inputs[1])) {
        if (!TryMerge(node, node.inputs[0], node.inputs[1])) {
          TryMerge(node, node.inputs[1], node.inputs[0]);
        }
      }
      NoteBand(node);
    }
  }

 private:
  bool TryMerge(Node& add, ValueId base, ValueId scattered) const {
    const Node* scatter = Producer(scattered);
    if (!scatter || (scatter->op != "ortt::IndexPut" && scatter->op != "ortt::SliceScatter"))
      return false;
    if (uses_[scattered] != 1 || !IsZeros(scatter->inputs[0])) return false;
    const bool adds =
        scatter->op == "ortt::IndexPut" && scatter->attributes.Int("accumulate", 0) != 0;
    if (!adds && !IsZeroUnder(base, BandOf(*scatter))) return false;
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
           constant.count() > 0 &&
           constant.Viewed({Layout::RowMajor(constant.dtype(), {})})
                   .ToBytes()
                   .find_first_not_of('\0') == std::string::npos;
  }

  std::optional<Band> BandOf(const Node& node) const {
    if (node.op != "ortt::SliceScatter") return std::nullopt;
    const auto list = [&](size_t index, int64_t fallback) {
      const bool given = index < node.inputs.size() && node.inputs[index] != kNoValue;
      return given ? graph_.values[node.inputs[index]].constant.ToIntegers() : Dims{fallback};
    };
    if (list(2, 0).size() != 1 || list(5, 1) != Dims{1}) return std::nullopt;
    const Dims& shape = graph_.shape(node.inputs[0]);
    const int64_t axis = NormalizeAxis(list(4, 0)[0], std::ssize(shape));
    const int64_t start = list(2, 0)[0];
    const int64_t begin = start < 0 ? std::max<int64_t>(start + shape[axis], 0) : start;
    const int64_t size = graph_.shape(node.inputs[1])[axis];
    return size > 0 ? std::optional(Band{axis, begin, begin + size}) : std::nullopt;
  }

  // Whether `value` is zeros with only other bands written into it.
  bool IsZeroUnder(ValueId value, const std::optional<Band>& band) const {
    const auto written = bands_.find(value);
    return band && (written == bands_.end() ? IsZeros(value) : !written->second.contains(*band));
  }

  // The result takes over its base's bands, so that a chain costs no more than its length.
  void NoteBand(const Node& node) {
    const std::optional<Band> band = BandOf(node);
    if (!band || !IsZeroUnder(node.inputs[0], band)) return;
    std::set<Band>& bands = bands_[node.outputs[0]];
    if (auto earlier = bands_.extract(node.inputs[0])) bands = std::move(earlier.mapped());
    bands.insert(*band);
  }

  Graph& graph_;
  std::vector<int> producers_;
  std::vector<int> uses_;
  std::unordered_map<ValueId, std::set<Band>> bands_;  // Of values that are otherwise zeros.
};

}  // namespace

void MergeScatters(Graph& graph) { ScatterMerger(graph).Run(); }

}  // namespace ortt
