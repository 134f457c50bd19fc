#include "training_ops/gpu/teams.h"

#include <algorithm>
#include <bit>

namespace ortt::gpu {
namespace {

constexpr int64_t kAdjacentLanes = 32;  // Enough for a whole cache line.

int64_t LanesFor(int64_t count) {
  return static_cast<int64_t>(
      std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(count, 1, kLanes))));
}

}  // namespace

int64_t TeamSize(int64_t results, int64_t terms, bool terms_are_adjacent, int64_t width) {
  if (terms_are_adjacent)
    return LanesFor(std::max(terms / width / 4, std::min(terms / width, kAdjacentLanes)));
  return std::min(LanesFor(terms / 4),
                  kLanes / LanesFor(std::min(results, kAdjacentLanes) / width));
}

Kernel ForTeams(Launch& launch, const Teams& x, const std::string& body) {
  launch.Size("result_count", x.results)
      .Size("term_count", x.terms)
      .Size("piece_size", x.piece_size)
      .Size("team_size", x.team_size)
      .Size("are_adjacent", int64_t{x.terms_are_adjacent});
  const int64_t pieces = x.terms == 0 ? 1 : CeilDiv(x.terms, x.piece_size);
  return launch.ForGroups({x.results, x.team_size, pieces}, R"(
    const I along = SMALLER(team_size, LANES), teams = LANES / along;
    const I apart = are_adjacent != 0 ? 1 : teams, tiles = (result_count + teams - 1) / teams;
    const I member = LANE / apart & (along - 1), piece = GROUP / tiles;
    const I team = (GROUP - piece * tiles) * teams + (are_adjacent != 0 ? LANE / along : LANE & (teams - 1));
    const bool is_real = team < result_count;
    const I result = is_real ? team : 0, first_term = piece * piece_size;
    const I end_term = is_real ? SMALLER(first_term + piece_size, term_count) : first_term;
  )" + body);
}

}  // namespace ortt::gpu
