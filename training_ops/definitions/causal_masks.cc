#include "training_ops/definitions/causal_masks.h"

#include <algorithm>
#include <cmath>

#include "core/tensor/dense.h"
#include "training_ops/definitions/formulas.h"

namespace ortt::attention {
namespace {

// The call that computes a value, apart from any broadcasts and leading axes of size 1.
std::optional<Call> Origin(Value x) {
  const std::optional<Node> node = x.producer();
  if (!node) return std::nullopt;
  const Call call = x.builder().CallOf(*node);
  const bool reshapes = call.op == "Unsqueeze" || call.op == "Reshape";
  const bool broadcasts =
      call.op == "Expand" || (reshapes && call[0].rank() <= x.rank() &&
                              SubDims(x.shape(), x.rank() - call[0].rank()) == call[0].shape());
  return broadcasts ? Origin(call[0]) : call;
}

std::optional<Dims> IntegersOf(Value x) {
  if (!x.constant() || IsFloat(x.dtype())) return std::nullopt;
  return x.constant()->ToIntegers();
}

// The number that all the elements are.
std::optional<int64_t> SoleInteger(Value x) {
  const std::optional<Dims> all = IntegersOf(x);
  if (!all || all->empty() || std::ranges::count(*all, all->front()) != std::ssize(*all))
    return std::nullopt;
  return all->front();
}

// Whether each element is its position along the axis that is `from_end` before the last.
bool Counts(Value x, int64_t from_end, int64_t length) {
  const std::optional<Dims> all = IntegersOf(x);
  const Dims wanted = from_end == 0 ? Dims{length} : Dims{length, 1};
  if (!all || x.rank() <= from_end || SubDims(x.shape(), -1 - from_end) != wanted) return false;
  for (int64_t index = 0; index < std::ssize(*all); ++index) {
    if ((*all)[index] != index % length) return false;
  }
  return true;
}

enum class Shows { kAll, kEarlierKeys, kUnknown };

Shows Analyse(Value condition, int64_t length, int depth) {
  constexpr int kMostDepth = 8;
  if (SoleInteger(condition) == 1) return Shows::kAll;
  const std::optional<Call> origin = depth < kMostDepth ? Origin(condition) : std::nullopt;
  if (!origin) return Shows::kUnknown;
  const Call& c = *origin;
  if (c.op == "And")
    return std::max(Analyse(c[0], length, depth + 1), Analyse(c[1], length, depth + 1));
  if (c.op == "Equal" && SoleInteger(c[0]) && SoleInteger(c[0]) == SoleInteger(c[1]))
    return Shows::kAll;
  const bool is_triangle =
      c.op == "LessOrEqual" && Counts(c[0], 0, length) && Counts(c[1], 1, length);
  return is_triangle ? Shows::kEarlierKeys : Shows::kUnknown;
}

// A small mask has been folded into a constant.
bool IsCausalConstant(const Tensor& mask, int64_t length) {
  if (mask.layout().rank() < 2 || SubDims(mask.shape(), -2) != Dims{length, length}) return false;
  const Tensor wide = Converted(mask, DType::kFloat32);
  for (int64_t index = 0; index < wide.count(); ++index) {
    const bool is_seen = index % length <= index / length % length;
    if (wide.data<float>()[index] != (is_seen ? 0 : -INFINITY)) return false;
  }
  return true;
}

}  // namespace

bool IsCausalMask(Value mask, int64_t length) {
  if (mask.constant()) return IsCausalConstant(*mask.constant(), length);
  std::optional<Call> c = Origin(mask);
  if (c && c->op == "Cast") c = Origin((*c)[0]);
  return c && c->op == "Where" && KnownScalar((*c)[1]) == 0 && KnownScalar((*c)[2]) == -INFINITY &&
         Analyse((*c)[0], length, 0) == Shows::kEarlierKeys;
}

}  // namespace ortt::attention
