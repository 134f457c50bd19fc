// Einsum, as one matrix product for each operand after the first.
#include <algorithm>
#include <cctype>
#include <map>

#include "training_ops/definitions/composite.h"
#include "training_ops/definitions/definitions.h"

namespace ortt {
namespace {

bool Contains(const Dims& labels, int64_t label) {
  return std::ranges::find(labels, label) != labels.end();
}

// A letter is its own label. The axes under an ellipsis count back from -1, so that they broadcast.
Dims ParseLabels(const std::string& term, int64_t ellipsis_rank) {
  Dims labels;
  const size_t ellipsis = term.find("...");
  for (size_t at = 0; at < term.size(); ++at) {
    if (at == ellipsis) {
      for (int64_t label = -ellipsis_rank; label < 0; ++label) labels.push_back(label);
      at += 2;
      continue;
    }
    ORTT_CHECK(std::isalpha(static_cast<unsigned char>(term[at])), "'{}' is not a term", term);
    labels.push_back(term[at]);
  }
  return labels;
}

struct Equation {
  explicit Equation(const Call& c) {
    std::string text = c.attributes.Get<std::string>("equation");
    std::erase(text, ' ');
    const size_t arrow = std::min(text.find("->"), text.size());
    for (size_t start = 0; start <= arrow;) {
      const size_t end = std::min(text.find(',', start), arrow);
      const std::string term = text.substr(start, end - start);
      ORTT_CHECK(operands.size() < c.inputs.size(), "the equation has more terms than inputs");
      const int64_t rank = c[operands.size()].rank();
      operands.push_back(ParseLabels(term, rank - std::ssize(term) + 3));
      ORTT_CHECK(std::ssize(operands.back()) == rank, "'{}' does not have {} axes", term, rank);
      for (const int64_t label : operands.back()) ++counts[label];
      start = end + 1;
    }
    ORTT_CHECK(operands.size() == c.inputs.size(), "the equation has fewer terms than inputs");
    if (arrow < text.size()) {
      result = ParseLabels(text.substr(arrow + 2), counts.empty() ? 0 : -counts.begin()->first);
    }
    for (const auto& [label, count] : counts) {
      if (arrow == text.size() && (label < 0 || count == 1)) result.push_back(label);
      ORTT_CHECK(std::ranges::count(result, label) <= 1, "the result repeats a label");
    }
    for (const int64_t label : result) {
      ORTT_CHECK(counts.contains(label), "the result has a label that no input has");
    }
  }

  std::vector<Dims> operands;
  Dims result;
  std::map<int64_t, int> counts;
};

// Gives `x` an axis for each of `all`, of size 1 if it has none. Repeated labels take a diagonal.
Value Aligned(Value x, const Dims& labels, const Dims& all) {
  Dims order, merged;
  Values diagonals;
  for (const int64_t label : all) {
    int64_t size = 1;
    int64_t span = 1;
    int64_t step = 0;
    for (int64_t axis = 0; axis < x.rank(); ++axis) {
      if (labels[axis] != label) continue;
      ORTT_CHECK(step == 0 || x.shape()[axis] == size, "a repeated label has two sizes");
      size = x.shape()[axis];
      step += span;
      span *= size;
      order.push_back(axis);
    }
    merged.push_back(span);
    diagonals.push_back(step > 1 ? Positions(x.builder(), size) * step : Value());
  }
  x = Reshape(Transpose(x, order), merged);
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (diagonals[axis]) x = Gather(x, diagonals[axis], axis);
  }
  return x;
}

Value SumOver(Value x, const Dims& axes) {
  return Reduce("ReduceSum", x, x.builder().Integers(axes));
}

// The product of two aligned operands, summed over the axes `summed`, which keep size 1.
Value Contracted(Value a, Value b, const Dims& summed) {
  Dims shape = BroadcastShapes(a.shape(), b.shape());
  Dims batch, left, right, inner;
  for (int64_t axis = 0; axis < a.rank(); ++axis) {
    const bool is_shared = a.shape()[axis] == b.shape()[axis];
    if (Contains(summed, axis)) {
      if (!is_shared) a = SumOver(a, {axis}), b = SumOver(b, {axis});
      inner.push_back(axis);
      shape[axis] = 1;
    } else {
      (is_shared ? batch : b.shape()[axis] == 1 ? left : right).push_back(axis);
    }
  }
  const auto matrices = [&](Value x, const Dims& rows, const Dims& columns, const Dims& unused) {
    const auto size = [&](const Dims& axes) { return Product(Permute(x.shape(), axes)); };
    return Reshape(Transpose(x, Join(Join(batch, rows), Join(columns, unused))),
                   {size(batch), size(rows), size(columns)});
  };
  const Value product = MatMul(matrices(a, left, inner, right), matrices(b, inner, right, left));
  const Dims order = Join(Join(batch, left), Join(right, inner));
  return Transpose(Reshape(product, Permute(shape, order)), InversePermutation(order));
}

Values Einsum(const Call& c) {
  const Equation equation(c);
  Dims all = equation.result;
  for (const auto& [label, count] : equation.counts) {
    if (!Contains(all, label)) all.push_back(label);
  }
  Value product;
  for (size_t index = 0; index < c.inputs.size(); ++index) {
    Dims finished;  // The axes that neither the result nor a later operand has.
    for (size_t axis = equation.result.size(); axis < all.size(); ++axis) {
      if (std::none_of(equation.operands.begin() + index + 1, equation.operands.end(),
                       [&](const Dims& labels) { return Contains(labels, all[axis]); })) {
        finished.push_back(axis);
      }
    }
    const Value x = Aligned(c[index], equation.operands[index], all);
    product = product ? Contracted(product, x, finished) : SumOver(x, finished);
  }
  return {Reshape(product, SubDims(product.shape(), 0, std::ssize(equation.result)))};
}

// An operand's gradient is an Einsum with that operand's term and the result's swapped, provided
// that the operand repeats no label and each of its labels also occurs in another term.
Value PortableEinsumGrad(Call einsum, Value dy, int64_t operand) {
  std::string text = einsum.attributes.Get<std::string>("equation");
  std::erase(text, ' ');
  const size_t arrow = text.find("->");
  if (arrow == std::string::npos || text.find('.') != std::string::npos) return {};
  ORTT_CHECK(operand >= 0 && operand < std::ssize(einsum.inputs), "there is no input {}", operand);
  size_t start = 0;
  for (int64_t i = 0; i < operand; ++i) start = text.find(',', start) + 1;
  if (start > arrow) return {};
  const std::string own = text.substr(start, text.find_first_of(",-", start) - start);
  const std::string terms =
      text.substr(0, arrow).replace(start, own.size(), text.substr(arrow + 2));
  for (const char label : own) {
    if (std::ranges::count(own, label) > 1 || terms.find(label) == std::string::npos) return {};
  }
  const Value shape = ShapeOf(std::exchange(einsum.inputs.at(operand), dy));
  return SumToShape(Expand(Op("Einsum", einsum.inputs, {{"equation", terms + "->" + own}}), shape),
                    shape);
}

}  // namespace

void DefineEinsum(Registry& registry) {
  registry.Add(Composite("Einsum", Einsum));
  registry.Edit("Einsum").portable_gradient = PortableEinsumGrad;
}

}  // namespace ortt
