// Turns x + scatter(zeros, updates) into scatter(x, updates). The gradients of slices and
// embeddings have that form, and this spares writing and adding their zeros.
#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "training_ops/passes/rules.h"

namespace ortt {
namespace {

bool IsZeros(Value x) {
  const Tensor* constant = x.constant();
  if (!constant || constant->count() == 0) return false;
  const Dims strides = constant->layout().BroadcastStrides(constant->shape());
  const Tensor first = constant->Viewed({Layout::RowMajor(constant->dtype(), {})});
  return strides == Dims(strides.size(), 0) &&
         first.ToBytes().find_first_not_of('\0') == std::string::npos;
}

// A slice with step 1 along one axis.
struct Band {
  int64_t axis, begin, end;

  // Two bands that may have elements in common are equivalent: neither is before the other.
  bool operator<(const Band& other) const { return axis == other.axis && end <= other.begin; }
};

// What the call writes, if it is an ortt::SliceScatter of such a slice.
std::optional<Band> BandOf(const std::optional<Call>& call) {
  if (!call || call->op != "ortt::SliceScatter") return std::nullopt;
  const Call& c = *call;
  if (c[2].integers().size() != 1 || (c[5] && c[5].integers() != Dims{1})) return std::nullopt;
  const int64_t axis = NormalizeAxis(c[4] ? c[4].integers()[0] : 0, c[0].rank());
  const int64_t start = c[2].integers()[0];
  const int64_t begin = start < 0 ? std::max<int64_t>(start + c[0].shape()[axis], 0) : start;
  const int64_t size = c[1].shape()[axis];
  return size > 0 ? std::optional(Band{axis, begin, begin + size}) : std::nullopt;
}

// For tensors that are zeros but for some bands: which bands those are.
class WrittenBands {
 public:
  // Null if `x` is not known to be such a tensor. The answer for a scatter takes over the one for
  // its input, so that a chain of scatters takes linear time.
  const std::set<Band>* Of(M m, Value x) {
    std::set<Band> bands;
    Value base = x;
    for (; !known_.contains(base.id()) && !IsZeros(base); base = m.Producer(base).value()[0]) {
      const std::optional<Band> band = BandOf(m.Producer(base));
      if (!band || !bands.insert(*band).second) return nullptr;
    }
    std::set<Band> all = std::move(known_[base.id()]);
    known_.erase(base.id());
    all.merge(bands);
    return bands.empty() ? &(known_[x.id()] = std::move(all)) : nullptr;
  }

 private:
  std::unordered_map<ValueId, std::set<Band>> known_;
};

// If `sum` adds up scatters into zeros whose bands cover an axis, the Concat that equals it. The
// scatters may all have been widened.
std::optional<Call> AsConcat(M m, Value sum) {
  constexpr size_t kMostTerms = 16;
  std::map<Band, Value> parts;
  for (Values pending = {sum}; !pending.empty();) {
    std::optional<Call> term = m.Producer(pending.back());
    if (pending.back().shape() != sum.shape() || pending.size() + parts.size() > kMostTerms)
      return std::nullopt;
    pending.pop_back();
    if (term && term->op == "Add") {
      pending.insert(pending.end(), term->inputs.begin(), term->inputs.end());
      continue;
    }
    if (term && term->op == "Cast" && IsHalf((*term)[0].dtype())) term = m.Producer((*term)[0]);
    const std::optional<Band> band = BandOf(term);
    if (!band || !IsZeros((*term)[0]) || !parts.emplace(*band, (*term)[1]).second)
      return std::nullopt;
  }
  const auto& [first, first_part] = *parts.begin();
  Call concat = {&sum.builder(), "Concat", {}, {{"axis", first.axis}}};
  int64_t end = 0;
  for (const auto& [band, part] : parts) {
    if (band.begin != std::exchange(end, band.end) || part.dtype() != first_part.dtype())
      return std::nullopt;
    concat.inputs.push_back(part);
  }
  return end == sum.shape()[first.axis] ? std::optional(concat) : std::nullopt;
}

}  // namespace

// The gradient of a split. A GPU copies all the parts in one launch, and writes no zeros.
Rules TiledScatterRules(const PassContext& context) {
  if (!context.device->is_gpu) return {};
  const Pattern scatter = Apply("ortt::SliceScatter");
  const Pattern sum = Pattern() + Either(scatter, Apply("Cast", scatter));
  return {{.pattern = sum,
           .conditions = {{"the slices cover the sum",
                           [=](M m) { return AsConcat(m, m[sum]).has_value(); }}},
           .replacement = [=](M m) {
             const Call concat = AsConcat(m, m[sum]).value();
             const Value whole = concat.builder->Emit(concat)[0];
             return whole.dtype() == m[sum].dtype() ? whole : Cast(whole, m[sum].dtype());
           }}};
}

Rules ScatterRules(const PassContext&) {
  const Pattern base, zeros = Pattern::Satisfying("zeros", IsZeros);
  const auto rule = [&](const Pattern& scatter, Rule::Condition condition) -> Rule {
    return {
        .pattern = base + scatter,
        .conditions = {{"the sum does not broadcast",
                        [=](M m) { return m[base].shape() == m[scatter].shape(); }},
                       std::move(condition)},
        .replacement =
            [=](M m) {
              m.NameAfter(scatter);
              Call call = m.call(scatter);
              call.inputs[0] = m[base];
              return call.builder->Emit(call)[0];
            },
    };
  };
  const Pattern rows = Apply("ortt::IndexPut", zeros);
  const Pattern slice = Apply("ortt::SliceScatter", zeros);
  const auto is_vacant = [=, written = std::make_shared<WrittenBands>()](M m) {
    const std::optional<Band> band = BandOf(m.call(slice));
    const std::set<Band>* others = band ? written->Of(m, m[base]) : nullptr;
    return others && !others->contains(*band);
  };
  return {rule(rows, {"the scatter adds",
                      [=](M m) { return m.call(rows).attributes.Flag("accumulate"); }}),
          rule(slice, {"the other term is known to be zero in that slice", is_vacant})};
}

}  // namespace ortt
