#include "training_ops/gpu/totals.h"

#include <map>

#include "core/base/error.h"
#include "training_ops/gpu/dialect.h"

namespace ortt::gpu {

// A sum of squares loses the variance of data that lie far from zero. So each lane measures its
// terms from the first of them.
Totals::Round Totals::OfTerms(const std::vector<Terms>& totals,
                              const std::function<std::string(const std::string&)>& sweep) {
  const int64_t width = result_width_ * term_width_;
  const std::string seen = Format("seen{}", arrays_++), loop = Format("FOR_VECTOR({})", width);
  std::string start = Format("I {} = 0;\n", seen), add;
  std::vector<Shares> shares;
  for (const auto& [name, dtype, term, are_moments] : totals) {
    const std::string_view type = TypeName(dtype);
    start += Format("{} {}[{}] = {{0}};\n", type, name, width);
    if (!are_moments) {
      add += Format("{}[e] += {};\n", name, term);
      shares.push_back({dtype, loop, name + "[e]"});
      continue;
    }
    start += Format("{0} {1}_shift[{2}] = {{0}}, {1}_squares[{2}] = {{0}};\n", type, name, width);
    add += Format(R"(if ({0} == 0) {1}_shift[e] = {2};
      {1}[e] += {2} - {1}_shift[e];
      {1}_squares[e] += ({2} - {1}_shift[e]) * ({2} - {1}_shift[e]);
    )",
                  seen, name, term);
    shares.push_back({dtype, Format("if ({} > 0) {}", seen, loop), name + "[e]",
                      "(end_term - first_term)", seen, name + "_shift[e]", name + "_squares[e]"});
  }
  Round round = Pool(shares);
  round.code = Format(
      "{0}for (I r = first_term + member * {1}; r < end_term; r += along * {1}, ++{2}) "
      "{{\n{3}}}\n{4}",
      start, term_width_, seen, sweep(add), round.code);
  return round;
}

Totals::Round Totals::OfPieces(const std::vector<Pieces>& totals) {
  std::vector<Shares> shares;
  for (const auto& [name, dtype, sum_or_mean, variance] : totals) {
    const std::string loop =
        Format("for (I p = member; p < {}_pieces; p += along) FOR_VECTOR({})", name, result_width_);
    const std::string size =
        Format("SMALLER({0}_piece_size, {0}_terms - p * {0}_piece_size)", name);
    shares.push_back(variance.empty() ? Shares{dtype, loop, sum_or_mean}
                                      : Shares{dtype, loop, "0", name + "_terms", size, sum_or_mean,
                                               Format("{} * {}", variance, size)});
  }
  return Pool(shares);
}

// Moments take two rounds. The first gives a rough mean, and the second the distances from it.
Totals::Round Totals::Pool(const std::vector<Shares>& totals) {
  std::vector<Addend> addends;
  for (const Shares& x : totals) {
    addends.push_back({x.dtype, x.loop,
                       x.count.empty() ? x.sum
                                       : Format("{0} * (({1}){2} / {3}) + {4} / ({1}){3}", x.shift,
                                                TypeName(x.dtype), x.size, x.count, x.sum)});
  }
  const Round first = AddUp(addends);
  addends.clear();
  for (size_t index = 0; index < totals.size(); ++index) {
    const Shares& x = totals[index];
    if (x.count.empty()) continue;
    const std::string gap = Format("({} - {})", x.shift, first.results[index]);
    addends.push_back({x.dtype, x.loop, Format("{} + {} * {}", x.sum, x.size, gap)});
    addends.push_back({x.dtype, x.loop,
                       Format("{0} + {1} * (2 * {2} + {3} * {1})", x.squares, gap, x.sum, x.size)});
  }
  const Round second = AddUp(addends);
  Round round = {first.code + second.code};
  auto next = second.results.begin();
  for (size_t index = 0; index < totals.size(); ++index) {
    const Shares& x = totals[index];
    if (x.count.empty()) {
      round.results.push_back(first.results[index]);
      continue;
    }
    const std::string error = Format("({} / {})", *next++, x.count);
    const std::string variance = Format("{0} / {1} - {2} * {2}", *next++, x.count, error);
    round.results.push_back(Format("{} + {}", first.results[index], error));
    round.results.push_back(Format("LARGER({}, 0)", variance));
  }
  return round;
}

// One loop combines all the sums of a type, since the time to compile can explode with the number
// of barriers.
Totals::Round Totals::AddUp(const std::vector<Addend>& addends) {
  const int array = arrays_++;
  std::map<DType, int64_t> sizes;
  Round round;
  std::string start, add, combine;
  for (const auto& [dtype, loop, term] : addends) {
    const std::string& result = round.results.emplace_back(Format(
        "{}s{}[{}{}]", TypeName(dtype), array, sizes[dtype], result_width_ > 1 ? " + e" : ""));
    sizes[dtype] += result_width_;
    add += Format("{} {} += {};\n", loop, result, term);
  }
  for (const auto& [dtype, size] : sizes) {
    types_.insert(dtype);
    start += Format("{0} {0}s{1}[{2}] = {{0}};\n", TypeName(dtype), array, size);
    combine += Format(
        "UNROLL for (int turn = 0; turn < {2}; ++turn) {{ COMBINE_TEAM({0}s{1}[turn], PLUS, "
        "shared_{0}, apart); }}\n",
        TypeName(dtype), array, size);
  }
  round.code = start + add + combine;
  return round;
}

std::string Totals::Declarations() const {
  std::string code;
  for (const DType dtype : types_)
    code += Format("LOCAL {0} shared_{0}[LANES];\n", TypeName(dtype));
  return code;
}

}  // namespace ortt::gpu
