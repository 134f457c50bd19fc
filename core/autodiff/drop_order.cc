#include "core/autodiff/drop_order.h"

#include <map>
#include <set>

#include "core/autodiff/recompute.h"

namespace ortt {
namespace {

// The node's running time, in units of the time that moving one element takes.
double CostOf(const Node& node, const std::vector<Dims>& shapes, const Registry& registry) {
  constexpr double kProductsPerElement = 32;
  const OpDef& def = registry.Get(node.op);
  if (def.rearranges) return 0;
  const auto count = static_cast<double>(Product(shapes[node.outputs[0]]));
  const int64_t depth = def.depth ? def.depth(shapes[node.inputs[0]], shapes[node.inputs[1]]) : 0;
  return count * (1 + static_cast<double>(depth) / kProductsPerElement);
}

struct Candidate {
  ValueId value;
  double bytes;
  double cost = 0;  // Of recomputing it, or its whole group if it is a group's leader.
  std::set<size_t> neighbours;
  std::optional<size_t> leader;  // Set once dropped. Adjacent dropped tensors form a group.
};

class Ranker {
 public:
  Ranker(const Graph& forward, const std::vector<Dims>& shapes, const ValueIds& saved,
         const Registry& registry) {
    const Repeatable repeatable(forward, registry, static_cast<int>(forward.outputs.size()));
    std::map<ValueId, size_t> places;
    for (const ValueId value : saved) {
      const auto bytes =
          static_cast<double>(Product(shapes[value]) * SizeOf(forward.values[value].dtype));
      if (bytes == 0 || repeatable.Producer(value) < 0 ||
          !places.emplace(value, candidates_.size()).second)
        continue;
      candidates_.push_back({value, bytes});
    }
    for (const auto& [value, place] : places) {
      const auto is_kept = [&, own = place](ValueId input) {
        const auto other = places.find(input);
        if (other == places.end()) return false;
        candidates_[own].neighbours.insert(other->second);
        candidates_[other->second].neighbours.insert(own);
        return true;
      };
      for (const int index : repeatable.Chain(value, is_kept)) {
        candidates_[place].cost += CostOf(forward.nodes[index], shapes, registry);
      }
    }
  }

  ValueIds Rank() && {
    ValueIds order;
    while (order.size() < candidates_.size()) {
      Candidate* best = nullptr;
      double least = 0;
      for (Candidate& candidate : candidates_) {
        if (candidate.leader) continue;
        const double score = JointCost(candidate) / candidate.bytes;
        if (!best || score < least) std::tie(best, least) = std::pair(&candidate, score);
      }
      best->cost = JointCost(*best);
      const size_t place = best - candidates_.data();
      for (const size_t group : GroupsBeside(*best)) candidates_[group].leader = place;
      best->leader = place;
      order.push_back(best->value);
    }
    return order;
  }

 private:
  std::set<size_t> GroupsBeside(const Candidate& candidate) const {
    std::set<size_t> groups;
    for (size_t place : candidate.neighbours) {
      if (!candidates_[place].leader) continue;
      while (candidates_[place].leader != place) place = *candidates_[place].leader;
      groups.insert(place);
    }
    return groups;
  }

  double JointCost(const Candidate& candidate) const {
    double cost = candidate.cost;
    for (const size_t group : GroupsBeside(candidate)) cost += candidates_[group].cost;
    return cost;
  }

  std::vector<Candidate> candidates_;
};

}  // namespace

ValueIds OrderByCostOfDropping(const Graph& forward, const std::vector<Dims>& shapes,
                               const ValueIds& saved, const Registry& registry) {
  return Ranker(forward, shapes, saved, registry).Rank();
}

}  // namespace ortt
