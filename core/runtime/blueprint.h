// A segment's graph with its cache of plans. Equal segments share a blueprint, and so share plans.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "core/base/lru_cache.h"
#include "core/runtime/plan.h"
#include "core/runtime/repeats.h"

namespace ortt {

inline constexpr size_t kPlansPerSegment = 64;

class Blueprint {
 public:
  Blueprint(Graph graph, std::vector<Ownership> ownership, Toolchain toolchain);

  // Whether `graph` and `ownership` equal this blueprint's, apart from names.
  bool Matches(const Graph& graph, const std::vector<Ownership>& ownership) const;

  // Whether planning reads the contents of an input.
  bool IsSize(size_t input) const { return is_size_[graph_.inputs[input]]; }

  // Everything that a plan depends on.
  Dims Key(const Tensors& inputs, int threads) const;

  // The plan's labels and errors name each node by its number: see WithNodeName.
  std::shared_ptr<const Plan> PlanFor(const Dims& key, const Tensors& inputs, int threads) const;

 private:
  Graph graph_;
  std::vector<Ownership> ownership_;
  Toolchain toolchain_;
  std::vector<bool> is_size_;
  bool has_device_;
  std::vector<Repeat> repeats_;
  mutable LruCache<Dims, Plan> plans_{kPlansPerSegment};
};

// Finds equal segments, such as a model's layers between host nodes, or in the stages of backward.
// The programs that are built with one pool have the same toolchain.
class BlueprintPool {
 public:
  // Returns an equal blueprint, or a new one. `names` receives the nodes' names, by number.
  std::shared_ptr<const Blueprint> For(Graph graph, std::vector<Ownership> ownership,
                                       const Toolchain& toolchain, std::vector<std::string>& names);

 private:
  std::map<size_t, std::vector<std::shared_ptr<const Blueprint>>> by_node_count_;
};

}  // namespace ortt
