#include "core/runtime/repeats.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "core/graph/analysis.h"

namespace ortt {
namespace {

constexpr int kShortestPeriod = 100;
constexpr int kFewestPeriods = 3;

// A range of nodes in which the sequence of operators repeats every `period` nodes.
struct Stretch {
  int begin, end, period;

  int saving() const { return ((end - begin) / period - 1) * period; }
};

// For each node, a number that stands for its operator and its attributes.
std::vector<int> Signatures(const Graph& graph) {
  // A longer search would be quadratic where each node has attributes of its own.
  constexpr size_t kMostVariants = 256;
  std::map<std::pair<std::string, size_t>, std::vector<int>> variants;
  std::vector<int> signatures;
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    std::vector<int>& firsts = variants[{node.op, node.inputs.size()}];
    const auto first = std::ranges::find_if(
        firsts, [&](int other) { return graph.nodes[other].attributes == node.attributes; });
    signatures.push_back(first == firsts.end() ? index : *first);
    if (first == firsts.end() && firsts.size() < kMostVariants) firsts.push_back(index);
  }
  return signatures;
}

// A stretch of several periods covers a multiple of its period, so only those starts are tried.
std::vector<Stretch> FindStretches(const std::vector<int>& signatures) {
  const int count = static_cast<int>(signatures.size());
  std::vector<Stretch> found;
  std::vector<int> known_until(count);  // For each node, the end of a stretch that has it.
  for (int period = kShortestPeriod; period * kFewestPeriods <= count; ++period) {
    const auto recurs = [&](int at) {
      return at >= 0 && at + period < count && signatures[at] == signatures[at + period];
    };
    for (int at = 0; at + period < count; at += period) {
      if (known_until[at] > at + period || !recurs(at)) continue;
      int begin = at;
      int last = at;
      while (recurs(begin - 1)) --begin;
      while (recurs(last + 1)) ++last;
      const int end = last + 1 + period;
      if (end - begin < kFewestPeriods * period) continue;
      found.push_back({begin, end, period});
      for (int& until : std::span(known_until).first(end).subspan(begin))
        until = std::max(until, end);
    }
  }
  return found;
}

// Keeps the stretches that save the most planning, and trims or drops those that overlap them.
std::vector<Stretch> WithoutOverlaps(std::vector<Stretch> stretches) {
  std::ranges::stable_sort(stretches, std::greater(), &Stretch::saving);
  std::vector<Stretch> chosen;
  for (Stretch stretch : stretches) {
    for (const Stretch& other : chosen) {
      if (other.end <= stretch.begin || stretch.end <= other.begin) continue;
      if (stretch.begin < other.begin) {
        stretch.end = other.begin;
      } else {
        stretch.begin = other.end;
      }
    }
    if (stretch.end - stretch.begin >= kFewestPeriods * stretch.period) chosen.push_back(stretch);
  }
  std::ranges::sort(chosen, {}, &Stretch::begin);
  return chosen;
}

class RepeatFinder {
 public:
  RepeatFinder(const Graph& graph, const Registry& registry)
      : graph_(graph),
        signatures_(Signatures(graph)),
        is_size_(FindSizeValues(graph, registry)),
        last_reader_(graph.values.size(), -1) {
    for (int index = 0; index < node_count(); ++index) {
      for (const ValueId value : graph.nodes[index].inputs) {
        if (value != kNoValue) last_reader_[value] = index;
      }
    }
    cut_costs_ = CutCosts(registry);
    for (const ValueId value : graph.outputs) last_reader_[value] = node_count();
  }

  std::vector<Repeat> Find() && {
    std::vector<Repeat> all;
    for (const Stretch& stretch : WithoutOverlaps(FindStretches(signatures_))) {
      const std::vector<Repeat> repeats = Cut(stretch);
      if (!AreGathered(repeats)) all.insert(all.end(), repeats.begin(), repeats.end());
    }
    std::vector<int> members(kinds_.size());
    for (const Repeat& repeat : all) ++members[repeat.kind];
    std::erase_if(all, [&](const Repeat& repeat) { return members[repeat.kind] == 1; });
    return all;
  }

 private:
  int node_count() const { return static_cast<int>(graph_.nodes.size()); }

  // For each node, the cost of a cut before it: 2 for each tensor that crosses the cut, plus 1 if
  // the next computing node is element-wise, since it might have fused with an earlier node.
  std::vector<int> CutCosts(const Registry& registry) const {
    const std::vector<bool> data_free = FindDataFreeValues(graph_, registry);
    std::vector<int> costs(node_count() + 1);
    for (int index = 0; index < node_count(); ++index) {
      for (const ValueId value : graph_.nodes[index].outputs) {
        if (data_free[value] || last_reader_[value] < 0) continue;
        costs[index + 1] += 2;
        costs[last_reader_[value] + 1] -= 2;
      }
    }
    std::partial_sum(costs.begin(), costs.end(), costs.begin());
    bool might_fuse = false;
    for (int index = node_count(); index-- > 0;) {
      const Node& node = graph_.nodes[index];
      const OpDef& def = registry.Get(node.op);
      if (!def.rearranges && !data_free[node.outputs.at(0)]) might_fuse = def.elementwise;
      costs[index] += might_fuse ? 1 : 0;
    }
    return costs;
  }

  std::vector<Repeat> Cut(const Stretch& stretch) {
    const auto costs =
        std::span(cut_costs_).subspan(stretch.begin + stretch.period, stretch.period);
    const int phase = static_cast<int>(std::ranges::min_element(costs) - costs.begin());
    std::vector<Repeat> repeats;
    for (int end = stretch.begin + phase + stretch.period; end <= stretch.end;
         end += stretch.period) {
      repeats.push_back(Between(end - stretch.period, end));
    }
    return repeats;
  }

  // Two ranges get the same kind if they agree in everything that specialisation looks at.
  Repeat Between(int first_node, int end_node) {
    Repeat repeat{first_node, end_node};
    Dims description;
    std::unordered_map<ValueId, int> numbers = {{kNoValue, -1}};
    const auto describe = [&](ValueId value) {
      const auto [number, is_new] = numbers.try_emplace(value, numbers.size());
      description.push_back(number->second);
      if (!is_new) return false;
      const ValueInfo& info = graph_.values[value];
      description.insert(description.end(),
                         {static_cast<int64_t>(info.dtype), is_size_[value] ? 1 : 0,
                          info.constant ? value : kNoValue});
      return true;
    };
    for (int index = first_node; index < end_node; ++index) {
      const Node& node = graph_.nodes[index];
      description.insert(description.end(), {signatures_[index], std::ssize(node.outputs)});
      for (const ValueId value : node.inputs) {
        if (describe(value)) repeat.inputs.push_back(value);
      }
      for (const ValueId value : node.outputs) {
        describe(value);
        const bool leaves = last_reader_[value] >= end_node;
        description.push_back(leaves ? 1 : 0);
        if (leaves) repeat.outputs.push_back(value);
      }
    }
    repeat.kind = kinds_.try_emplace(std::move(description), kinds_.size()).first->second;
    return repeat;
  }

  // Whether one node reads from many of the repeats, as the sum of a shared weight's gradients
  // does. A device may fuse such a sum with its terms, which gains more than sharing a plan does.
  bool AreGathered(const std::vector<Repeat>& repeats) const {
    std::unordered_map<ValueId, int> sources;
    for (const Repeat& repeat : repeats) {
      for (const ValueId value : repeat.outputs) sources[value] = repeat.first_node;
    }
    const auto later = std::span(graph_.nodes).subspan(repeats.back().end_node);
    return std::ranges::any_of(later, [&](const Node& node) {
      if (std::ssize(node.inputs) < kFewestPeriods) return false;
      std::set<int> read;
      for (const ValueId value : node.inputs) {
        if (sources.contains(value)) read.insert(sources[value]);
      }
      return std::ssize(read) >= kFewestPeriods;
    });
  }

  const Graph& graph_;
  std::vector<int> signatures_;
  std::vector<bool> is_size_;
  std::vector<int> last_reader_;
  std::vector<int> cut_costs_;
  std::map<Dims, int> kinds_;
};

}  // namespace

std::vector<Repeat> FindRepeats(const Graph& graph, const Registry& registry) {
  if (std::ssize(graph.nodes) < int64_t{kFewestPeriods} * kShortestPeriod) return {};
  return RepeatFinder(graph, registry).Find();
}

}  // namespace ortt
