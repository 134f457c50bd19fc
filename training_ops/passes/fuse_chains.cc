#include "training_ops/passes/fuse_chains.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/base/switches.h"
#include "core/passes/prune.h"
#include "training_ops/passes/defer_results.h"
#include "training_ops/passes/fuse_elementwise.h"

namespace ortt {
namespace {

// Shapes that differ only in leading axes of size 1 broadcast alike.
Dims Trimmed(const Dims& shape) {
  return {std::ranges::find_if(shape, [](int64_t size) { return size != 1; }), shape.end()};
}

Dims Padded(const Dims& shape, size_t rank) { return Join(Dims(rank - shape.size(), 1), shape); }

// What a chain iterates over. A chain that only joins pieces keeps its whole shape.
struct Domain {
  Dims shape;
  std::optional<Dims> kept;  // Nothing until the chain has a total.
};

// The domain of a chain that holds two others, if there can be one. Either they have one shape and
// agree on what they keep, or the smaller one works on the results of the larger one's totals, or
// it joins pieces whose results the larger one reads.
std::optional<Domain> Merged(Domain a, Domain b) {
  if (a.shape == b.shape) {
    if (a.kept && b.kept && a.kept != b.kept) return std::nullopt;
    return a.kept ? a : b;
  }
  if (Product(a.shape) < Product(b.shape)) std::swap(a, b);
  if (b.kept.value_or(b.shape) != b.shape || a.kept.value_or(b.shape) != b.shape)
    return std::nullopt;
  const bool broadcasts = b.shape.size() <= a.shape.size() &&
                          std::ranges::equal(Padded(b.shape, a.shape.size()), a.shape,
                                             [](int64_t x, int64_t y) { return x == 1 || x == y; });
  if (!broadcasts || !(a.kept || b.kept)) return std::nullopt;
  return Domain{a.shape, b.shape};
}

// Nodes that run as one kernel, at the position of the last. A chain closes once a node outside it
// reads one of its values. Until then nothing depends on it, so it can move later with no cycle.
struct Chain {
  Domain domain;
  std::vector<Node> nodes;
  std::map<ValueId, ValueId> repeats;  // Its own copies of other chains' values.
  bool is_open = true;
};

class Chainer {
 public:
  Chainer(Graph& graph, const Registry& registry, const DeviceTraits& device, size_t most_nodes)
      : graph_(graph), registry_(registry), device_(device), most_nodes_(most_nodes) {}

  void Run() && {
    std::vector<Node> nodes = std::move(graph_.nodes);
    written_.insert(graph_.outputs.begin(), graph_.outputs.end());
    for (const Node& node : nodes) {
      if (!CanChain(node)) written_.insert(node.inputs.begin(), node.inputs.end());
    }
    for (Node& node : nodes) {
      for (const ValueId value : node.inputs) JoinPieces(value);
      if (CanChain(node)) {
        Add(std::move(node));
        continue;
      }
      for (const ValueId value : node.inputs) Close(value);
      others_.emplace(chains_.size(), std::move(node));
      chains_.emplace_back();
    }
    for (const ValueId value : graph_.outputs) JoinPieces(value);
    Emit();
  }

 private:
  // How far back a repetition goes. A half value is cheap to write for the purpose.
  enum class Reach : uint8_t { kToMemory, kToHalves };

  struct Writer {
    Node node;
    int chain = -1;
    bool follows_total = false;  // It is a total of its chain, or is computed from one.
  };

  bool CanChain(const Node& node) const {
    const bool suits = IsTotal(node) ? IsFloat(graph_.values[node.inputs[0]].dtype)
                                     : registry_.Get(node.op).elementwise;
    return suits && device_.can_chain(graph_, node);
  }

  Dims ShapeOf(ValueId value) const { return Trimmed(graph_.shape(value)); }

  int ChainOf(ValueId value) const {
    const auto entry = writers_.find(value);
    return entry == writers_.end() ? -1 : entry->second.chain;
  }

  void Close(ValueId value) {
    if (const int chain = ChainOf(value); chain >= 0) chains_[chain].is_open = false;
  }

  int NewChain(Domain domain) {
    chains_.push_back({std::move(domain)});
    return static_cast<int>(chains_.size() - 1);
  }

  void Add(Node node) {
    const bool is_total = IsTotal(node);
    if (is_total) node.inputs.resize(1);
    const Dims result = ShapeOf(node.outputs[0]);
    const int chain = NewChain(is_total ? Domain{ShapeOf(node.inputs[0]), result} : Domain{result});
    // What follows a total cannot be repeated, so its chain has the first claim to merge.
    for (const ValueId value : node.inputs) {
      if (ChainOf(value) >= 0 && writers_.at(value).follows_total) TryMerge(ChainOf(value), chain);
    }
    for (ValueId& value : node.inputs) value = Pull(value, chain);
    for (const ValueId value : node.inputs) MergeWithLastReader(value, chain);
    if (is_total) SplitIntoPieces(node);
    Append(std::move(node), chain);
  }

  // The join waits until its result is needed, so that more totals can enter the chain.
  void SplitIntoPieces(Node& total) {
    const Dims shape = graph_.shape(total.inputs[0]);
    const Dims kept = graph_.shape(total.outputs[0]);
    const int64_t terms = Product(shape) / Product(kept);
    const int64_t size = PieceSize(shape, Padded(kept, shape.size()));
    if (size >= terms) return;
    Node join = {kJoinPieces,
                 {},
                 total.outputs,
                 {{"terms", terms}, {"joined_size", size}, {kIsAdapted, 1}},
                 total.name};
    for (ValueId& value : total.outputs) {
      const ValueInfo info = graph_.values[value];
      value = graph_.AddValue({info.name, info.dtype, Join(Dims{CeilDiv(terms, size)}, kept)});
    }
    total.attributes = {{kPieceSize, size}, {kIsAdapted, 1}};
    join.inputs = total.outputs;
    for (const ValueId value : join.outputs) joins_[value] = join;
  }

  void JoinPieces(ValueId value) {
    if (!joins_.contains(value) || writers_.contains(value)) return;
    Close(joins_[value].inputs[0]);
    Append(joins_[value], NewChain({ShapeOf(value), ShapeOf(value)}));
  }

  // Makes `value` available to `chain` as cheaply as it can, and returns what to read for it.
  ValueId Pull(ValueId value, int chain) {
    if (ChainOf(value) < 0 || ChainOf(value) == chain || TryMerge(ChainOf(value), chain))
      return value;
    const Node& node = writers_.at(value).node;
    if (fuses_ && node.op == "Cast" && IsHalf(graph_.values[node.inputs[0]].dtype))
      return Repeat(value, chain, Reach::kToHalves);
    for (const Reach reach : {Reach::kToMemory, Reach::kToHalves}) {
      if (fuses_ && IsCheapToRepeat(value, chain, reach)) return Repeat(value, chain, reach);
    }
    Close(value);
    return value;
  }

  bool MayRepeat(ValueId value, int chain, Reach reach) const {
    if (reach == Reach::kToHalves && IsHalf(graph_.values[value].dtype)) return false;
    if (ChainOf(value) < 0 || ChainOf(value) == chain) return false;
    const Writer& writer = writers_.at(value);
    return !writer.follows_total && !written_.contains(value);
  }

  // A value is repeated if its chain's inputs take no more bytes than it does, or somewhat more
  // where that keeps its chain open. A broadcast value is repeated for every element that reads it,
  // so only a few simple steps qualify.
  bool IsCheapToRepeat(ValueId value, int chain, Reach reach) const {
    static const std::set<std::string> simple = {"Add", "Cast", "Div", "Mul", "Neg", "Sqrt", "Sub"};
    if (!MayRepeat(value, chain, reach)) return false;
    const Dims shape = ShapeOf(value);
    const bool is_broadcast = shape != chains_[chain].domain.shape;
    size_t steps = 0;
    int64_t bytes = 0;
    std::set<ValueId> seen;
    for (ValueIds pending = {value}; !pending.empty();) {
      const ValueId next = pending.back();
      pending.pop_back();
      if (!seen.insert(next).second || ShapeOf(next) != shape) continue;
      const DType dtype = graph_.values[next].dtype;
      if (!MayRepeat(next, chain, reach)) {
        bytes += ChainOf(next) == chain ? 0 : SizeOf(dtype);
        continue;
      }
      const Node& node = writers_.at(next).node;
      if (is_broadcast && (!simple.contains(node.op) || dtype == DType::kFloat64)) return false;
      if (++steps > std::min<size_t>(is_broadcast ? 6 : 32, most_nodes_ / 2)) return false;
      pending.insert(pending.end(), node.inputs.begin(), node.inputs.end());
    }
    const int64_t allowance = chains_[ChainOf(value)].is_open ? 4 : 1;
    return is_broadcast || bytes <= allowance * SizeOf(graph_.values[value].dtype);
  }

  // It repeats all the steps of that shape which IsCheapToRepeat has counted.
  ValueId Repeat(ValueId value, int chain, Reach reach) {
    if (const auto known = chains_[chain].repeats.find(value);
        known != chains_[chain].repeats.end())
      return known->second;
    Node node = writers_.at(value).node;
    for (ValueId& input : node.inputs) {
      const bool goes_on = MayRepeat(input, chain, reach) && ShapeOf(input) == ShapeOf(value);
      input = goes_on ? Repeat(input, chain, reach) : Pull(input, chain);
    }
    const ValueId copy = node.outputs[0] = graph_.AddValue(ValueInfo(graph_.values[value]));
    Append(std::move(node), chain);
    return chains_[chain].repeats[value] = copy;
  }

  // Two chains that read the same tensor share the read. Merging delays the earlier one, and so
  // keeps its inputs alive for longer.
  void MergeWithLastReader(ValueId value, int chain) {
    constexpr int kMostDistance = 16;
    const auto reader = last_readers_.find(value);
    if (reader == last_readers_.end() || ShapeOf(value) != chains_[chain].domain.shape) return;
    const int other = ChainOf(reader->second);
    if (chain - other <= kMostDistance) TryMerge(other, chain);
  }

  // Two open chains never read each other, so their nodes can follow in either order.
  bool TryMerge(int from, int into) {
    Chain &source = chains_[from], &target = chains_[into];
    if (!fuses_ || from == into || !source.is_open) return false;
    if (source.nodes.size() + target.nodes.size() >= most_nodes_) return false;
    const std::optional<Domain> domain = Merged(source.domain, target.domain);
    if (!domain) return false;
    target.domain = *domain;
    for (const Node& node : source.nodes) {
      for (const ValueId value : node.outputs) writers_.at(value).chain = into;
    }
    std::ranges::move(target.nodes, std::back_inserter(source.nodes));
    target.nodes = std::exchange(source.nodes, {});
    target.repeats.merge(source.repeats);
    return true;
  }

  void Append(Node node, int chain) {
    bool follows_total = IsTotal(node);
    for (const ValueId value : node.inputs) {
      last_readers_[value] = node.outputs[0];
      follows_total |= ChainOf(value) == chain && writers_.at(value).follows_total;
    }
    for (const ValueId value : node.outputs) writers_[value] = {node, chain, follows_total};
    chains_[chain].nodes.push_back(std::move(node));
  }

  // It goes backwards, since a chain writes only the values that later nodes read.
  void Emit() {
    std::set<ValueId> read(graph_.outputs.begin(), graph_.outputs.end());
    graph_.nodes.clear();
    for (size_t place = chains_.size(); place-- > 0;) {
      Node node = others_.contains(place) ? std::move(others_[place]) : Fuse(chains_[place], read);
      if (node.op.empty()) continue;
      read.insert(node.inputs.begin(), node.inputs.end());
      graph_.nodes.push_back(std::move(node));
    }
    std::ranges::reverse(graph_.nodes);
  }

  // Some of a chain's nodes may turn out unread, so the domain comes from those that remain.
  Node Fuse(const Chain& chain, const std::set<ValueId>& read) const {
    Node fused = FusedNode(graph_, chain.nodes, read);
    if (fused.op.empty()) return fused;
    const Graph& body = *fused.attributes.Get<Subgraph>("body");
    Dims shape;
    bool needs_teams = false;
    for (const Node& node : body.nodes) {
      const bool reduces = IsTotal(node) && !IsJoin(node);
      shape = BroadcastShapes(shape, body.shape(reduces ? node.inputs[0] : node.outputs[0]));
      needs_teams |= IsTotal(node);
    }
    const auto is_smaller = [&](ValueId value) {
      return Product(body.shape(value)) < Product(shape);
    };
    needs_teams |= std::ranges::any_of(body.outputs, is_smaller);
    fused.attributes.Set("shape", shape);
    fused.attributes.Set(kKeptShape,
                         needs_teams ? Padded(chain.domain.kept.value(), shape.size()) : shape);
    return fused;
  }

  Graph& graph_;
  const Registry& registry_;
  const DeviceTraits& device_;
  size_t most_nodes_;
  bool fuses_ = most_nodes_ > 1 && IsEnabled("fuse-elementwise");
  std::set<ValueId> written_;  // The values that are in memory however the chains form.
  std::vector<Chain> chains_;  // One for each place in the new graph. Many end up empty.
  std::map<size_t, Node> others_;
  std::unordered_map<ValueId, Writer> writers_;
  std::unordered_map<ValueId, Node> joins_;
  std::unordered_map<ValueId, ValueId> last_readers_;  // That reader is named by its output.
};

// A chain broadcasts by itself, and an Expand between two of its nodes would cut it.
void ReadThroughExpands(Graph& graph, const Registry& registry, const DeviceTraits& device) {
  const std::vector<int> producers = graph.Producers();
  for (Node& node : graph.nodes) {
    if (!registry.Get(node.op).elementwise || !device.can_chain(graph, node)) continue;
    for (ValueId& value : node.inputs) {
      if (producers[value] < 0 || graph.nodes[producers[value]].op != "Expand") continue;
      value = graph.nodes[producers[value]].inputs[0];
      node.attributes.Set(kIsAdapted, 1);
    }
  }
  Prune(graph, registry);
}

}  // namespace

// A row of a normal length is one piece, which lets its chain go on past the total. Otherwise there
// are enough pieces to fill a GPU, but few enough for each team of the next chain to join them all.
int64_t PieceSize(const Dims& shape, const Dims& kept) {
  constexpr int64_t kLongestRow = 16384, kLeastPiece = 256, kWidestVector = 8;
  const int64_t results = Product(kept), terms = Product(shape) / results;
  const auto first_summed = std::ranges::mismatch(kept, shape).in1;
  const bool is_row = std::all_of(first_summed, kept.end(), [](int64_t size) { return size == 1; });
  if (terms <= (is_row ? kLongestRow : kLeastPiece)) return terms;
  const int64_t most_pieces = results < kWidestVector ? 1024 : 128;
  const int64_t least = is_row ? kLongestRow / 4 : kLeastPiece;
  return std::max(least, RoundUp(CeilDiv(terms, most_pieces), kWidestVector));
}

void FuseChains(Graph& graph, const Registry& registry, const DeviceTraits& device) {
  const auto fits = [&](const Node& node) {
    return node.op != kFusedElementwise ||
           device.can_launch(*node.attributes.Get<Subgraph>("body"));
  };
  ReadThroughExpands(graph, registry, device);
  DeferResults(graph, registry);
  const Graph unfused = graph;
  for (const size_t most_nodes : {kMostFusedNodes, kMostFusedNodes / 4, kMostFusedNodes / 8,
                                  kMostFusedNodes / 16, size_t{1}}) {
    graph = unfused;
    Chainer(graph, registry, device, most_nodes).Run();
    if (std::ranges::all_of(graph.nodes, fits)) return;
  }
}

}  // namespace ortt
