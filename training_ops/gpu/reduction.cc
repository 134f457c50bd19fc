#include "training_ops/gpu/reduction.h"

#include "training_ops/gpu/dialect.h"
#include "training_ops/gpu/primitives.h"
#include "training_ops/gpu/teams.h"

namespace ortt::gpu {
namespace {

constexpr int64_t kTermsPerLane = 32;

std::string Neutral(const std::string& op, DType dtype) {
  if (op == "Add" || op == "Mul") return op == "Add" ? "0" : "1";
  if (IsFloat(dtype)) return op == "Max" ? "-ENDLESS" : "ENDLESS";
  if (dtype == DType::kBool) return op == "Max" ? "0" : "1";
  const std::string lowest =
      TypeName(dtype).starts_with('u') ? "(u64)0" : Format("((u64)1 << {})", 8 * SizeOf(dtype) - 1);
  return op == "Max" ? lowest : "~" + lowest;
}

// Cuts the terms into pieces, and writes a row of partial results for each piece.
Kernel InPieces(Launch& launch, const Reduction& x, int64_t team_size) {
  const DType dtype = Working(x.results.layout.dtype);
  launch.Type("Total", dtype)
      .Floats("results", x.results)
      .Define("COMBINE(a, b)", Combination(x.op, dtype));
  return ForTeams(
      launch,
      {x.result_count, x.term_count, team_size * kTermsPerLane, team_size, x.terms_are_adjacent},
      Format(R"(
    LOCAL Total shared[LANES];
    const I k = result;
    Total total = (Total)({});
    {}
    for (I r = first_term + member; r < end_term; r += along) {{
      {}
      const Total term = {};
      total = COMBINE(total, term);
    }}
    COMBINE_TEAM(total, COMBINE, shared, apart);
    if (is_real && member == 0) SET(results, piece * result_count + k, total);)",
             Neutral(x.op, dtype), x.for_result, x.for_term, x.term));
}

}  // namespace

Kernel Reduce(KernelContext& context, Launch& launch, const Reduction& x) {
  const int64_t team_size = TeamSize(x.result_count, x.term_count, x.terms_are_adjacent);
  const int64_t pieces = CeilDiv(x.term_count, team_size * kTermsPerLane);
  if (pieces <= 1) return InPieces(launch, x, team_size);
  Reduction first = x;
  first.results =
      Operand::Scratch(context, Working(x.results.layout.dtype), pieces * x.result_count);
  Launch next(launch.cache(), "Combine");
  return InSequence(
      {InPieces(launch, first, team_size), Reduce(context, next.Pointer("partial", first.results),
                                                  {.result_count = x.result_count,
                                                   .term_count = pieces,
                                                   .op = x.op,
                                                   .term = "partial[r * result_count + k]",
                                                   .results = x.results})});
}

Kernel ForRows(Launch& launch, int64_t rows, int64_t size, const std::string& body) {
  const int64_t team_size = TeamSize(rows, size, /*terms_are_adjacent=*/true);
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
