#include "training_ops/gpu/reduction.h"

#include <algorithm>
#include <bit>
#include <map>

#include "training_ops/gpu/dialect.h"
#include "training_ops/gpu/primitives.h"

namespace ortt::gpu {
namespace {

constexpr int64_t kTermsPerLane = 32;
constexpr int64_t kAdjacentLanes = 32;  // Enough for a whole cache line.

int64_t LanesFor(int64_t count) {
  return static_cast<int64_t>(
      std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(count, 1, kLanes))));
}

// The size of the team that reduces this many adjacent terms. It is a power of two.
int64_t TeamFor(int64_t terms) {
  return LanesFor(std::max(terms / 4, std::min(terms, kAdjacentLanes)));
}

std::string Neutral(const std::string& op, DType dtype) {
  if (op == "Add" || op == "Mul") return op == "Add" ? "0" : "1";
  if (IsFloat(dtype)) return op == "Max" ? "-ENDLESS" : "ENDLESS";
  if (dtype == DType::kBool) return op == "Max" ? "0" : "1";
  const std::string lowest =
      TypeName(dtype).starts_with('u') ? "(u64)0" : Format("((u64)1 << {})", 8 * SizeOf(dtype) - 1);
  return op == "Max" ? lowest : "~" + lowest;
}

// Reduces several totals of the same kind across a team. A loop handles them one at a time, so that
// neither the local memory nor the number of barriers grows with their number. Compile time can
// explode with the number of barriers.
std::string JoinTeam(std::string_view type, const std::vector<size_t>& totals) {
  std::string list, unpack;
  for (size_t turn = 0; turn < totals.size(); ++turn) {
    list += Format("total{}, ", totals[turn]);
    unpack += Format("total{} = joined{}[{}];\n", totals[turn], totals[0], turn);
  }
  return Format(R"(
    LOCAL {0} shared{1}[LANES];
    {0} joined{1}[] = {{{2}}};
    for (I turn = 0; turn < {3}; ++turn) {{
      COMBINE_TEAM(joined{1}[turn], COMBINE{1}, shared{1}, apart);
    }}
    {4})",
                type, totals[0], list, totals.size(), unpack);
}

// Cuts the terms into `pieces`, and writes a row of partial results for each piece.
Kernel InPieces(Launch& launch, const Reduction& x, int64_t team_size, int64_t pieces) {
  std::string start, add, join, store;
  std::map<std::pair<std::string, DType>, std::vector<size_t>> kinds;
  for (size_t n = 0; n < x.totals.size(); ++n) {
    const auto& [op, term, results] = x.totals[n];
    const DType dtype = results.layout.dtype;
    launch.Pointer(Format("results{}", n), results)
        .Define(Format("COMBINE{}(a, b)", n), Combination(op, dtype));
    kinds[{op, dtype}].push_back(n);
    start += Format("{0} total{1} = ({0})({2});\n", TypeName(dtype), n, Neutral(op, dtype));
    add += Format("const {0} term{1} = {2};\ntotal{1} = COMBINE{1}(total{1}, term{1});\n",
                  TypeName(dtype), n, term);
    store += Format("results{0}[piece * result_count + k] = total{0};\n", n);
  }
  for (const auto& [kind, totals] : kinds) join += JoinTeam(TypeName(kind.second), totals);
  launch.Size("result_count", x.results)
      .Size("term_count", x.terms)
      .Size("team_size", team_size)
      .Size("are_adjacent", int64_t{x.terms_are_adjacent})
      .Size("piece_size", team_size * kTermsPerLane);
  return launch.ForGroups({x.results, team_size, pieces},
                          Format(R"(
    const I along = SMALLER(team_size, LANES), teams = LANES / along;
    const I apart = are_adjacent != 0 ? 1 : teams, tiles = (result_count + teams - 1) / teams;
    const I member = LANE / apart % along;
    const I k = GROUP % tiles * teams + LANE / (apart * along) * apart + LANE % apart;
    const I piece = GROUP / tiles;
    {}
    if (k < result_count) {{
      {}
      const I end = SMALLER((piece + 1) * piece_size, term_count);
      for (I r = piece * piece_size + member; r < end; r += along) {{
        {}{}
      }}
    }}
    {}
    if (k < result_count && member == 0) {{
      {}
    }})",
                                 start, x.for_result, x.for_term, add, join, store));
}

// The reduction that combines the partial results.
Reduction OfPieces(Launch& launch, const Total& total, const Operand& partial, int64_t results,
                   int64_t pieces) {
  launch.Pointer("partial", partial);
  return {results, pieces, false,
          "",      "",     {{total.op, "partial[r * result_count + k]", total.results}}};
}

}  // namespace

Kernel Reduce(KernelContext& context, Launch& launch, const Reduction& x) {
  const int64_t along =
      x.terms_are_adjacent
          ? TeamFor(x.terms)
          : std::min(LanesFor(x.terms), kLanes / std::min(LanesFor(x.results), kAdjacentLanes));
  const int64_t pieces = std::max<int64_t>(CeilDiv(x.terms, along * kTermsPerLane), 1);
  Reduction first = x;
  std::vector<Kernel> kernels(1);
  for (Total& total : first.totals) {
    const Operand partial =
        pieces > 1 ? Operand::Scratch(context, total.results.layout.dtype, pieces * x.results)
                   : total.results;
    Launch next(launch.cache(), "Combine");
    const Reduction rest = OfPieces(next, total, partial, x.results, pieces);
    if (pieces > 1) {
      kernels.push_back(Reduce(context, next, rest));
    } else {
      InPieces(next, rest, 1, 1);  // Declared now, so that a larger batch compiles nothing.
    }
    total.results = partial;
  }
  kernels[0] = InPieces(launch, first, along, pieces);
  return InSequence(std::move(kernels));
}

Kernel ForRows(Launch& launch, int64_t rows, int64_t size, const std::string& body) {
  const int64_t team_size = TeamFor(size);
  launch.Size("rows", rows).Size("row_size", size).Size("team_size", team_size);
  launch.Define("FOR_ROW(j)", "for (I j = member; j < size; j += along)");
  launch.Define("COMBINE_ROW(value, COMBINE)", "COMBINE_TEAM(value, COMBINE, shared, 1)");
  return launch.ForGroups({rows, team_size}, R"(
    LOCAL T shared[LANES];
    const I along = SMALLER(team_size, LANES), member = LANE % along;
    const I any_row = GROUP * (LANES / along) + LANE / along;
    const I row = any_row < rows ? any_row : 0;
    const I size = any_row < rows ? row_size : 0;)" +
                                                 body);
}

}  // namespace ortt::gpu
