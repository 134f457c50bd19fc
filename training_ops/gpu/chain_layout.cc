#include "training_ops/gpu/chain_layout.h"

#include <algorithm>
#include <map>

#include "training_ops/common/loops.h"
#include "training_ops/gpu/launch.h"
#include "training_ops/passes/fuse_chains.h"

namespace ortt::gpu {
namespace {

// Whether each input, and then each output, has a first axis that counts pieces.
std::vector<bool> FindPieces(const Graph& body) {
  std::vector<bool> has_pieces(body.values.size());
  for (const Node& node : body.nodes) {
    if (!IsJoin(node) && !node.attributes.Has(kPieceSize)) continue;
    for (const ValueId value : IsJoin(node) ? node.inputs : node.outputs) has_pieces[value] = true;
  }
  std::vector<bool> operands;
  for (const ValueIds* values : {&body.inputs, &body.outputs}) {
    for (const ValueId value : *values) operands.push_back(has_pieces[value]);
  }
  return operands;
}

Dims WithoutUnitAxes(Dims order, const Dims& shape) {
  std::erase_if(order, [&](int64_t axis) { return shape[axis] == 1; });
  return order;
}

// The order of axes in which most of the inputs' bytes lie. The order that the first output's
// readers prefer breaks a tie. It wins outright for a lone cast, which then replaces a copy.
Dims LoopOrder(const KernelContext& context, const Graph& body, const Dims& shape) {
  Dims preferred = context.PreferredOrder(0);
  const bool has_preference = !preferred.empty() && context.output(0).shape == shape;
  const auto is_cast = [](const Node& node) { return node.op == "Cast"; };
  if (has_preference && std::ranges::all_of(body.nodes, is_cast)) return preferred;
  std::map<Dims, int64_t> votes = {{Iota(std::ssize(shape)), 0}};
  if (has_preference) votes[preferred] = 1;
  for (int index = 0; index < std::ssize(body.inputs); ++index) {
    const Layout input = context.input(index);
    if (input.shape == shape && input.Span().bytes >= input.bytes())
      votes[input.Order()] += 2 * SizeOf(input.dtype);
  }
  return std::ranges::max_element(votes, {}, [](auto& entry) { return entry.second; })->first;
}

// An output follows the loops, unless its readers prefer an order with the same innermost axis.
Dims OutputOrder(const KernelContext& context, int index, const Dims& loops, bool has_pieces) {
  const Dims shape = context.output(index).shape;
  const int64_t shift = std::ssize(shape) - std::ssize(loops);
  Dims order = has_pieces ? Dims{0} : Dims();
  for (const int64_t axis : loops) {
    if (axis + shift >= int64_t{has_pieces}) order.push_back(axis + shift);
  }
  const Dims preferred = context.PreferredOrder(index);
  if (has_pieces || preferred.empty() || Product(shape) <= 1) return order;
  const bool costs_nothing =
      WithoutUnitAxes(preferred, shape).back() == WithoutUnitAxes(order, shape).back();
  return costs_nothing ? preferred : order;
}

}  // namespace

ChainLayout::ChainLayout(KernelContext& context)
    : shape(context.call().attributes.Get<Dims>("shape")),
      kept(context.call().attributes.Get<Dims>(kKeptShape)) {
  const Graph& body = *context.call().attributes.Get<Subgraph>("body");
  const Dims order = LoopOrder(context, body, shape);
  for (const int64_t axis : WithoutUnitAxes(order, shape)) {
    terms_are_adjacent = kept[axis] == 1;
    (terms_are_adjacent ? term_axes : result_axes).push_back(axis);
  }

  DType narrowest = DType::kFloat64;
  const std::vector<bool> has_pieces = FindPieces(body);
  for (int index = 0; index < std::ssize(has_pieces); ++index) {
    const int output = index - static_cast<int>(body.inputs.size());
    Layout layout =
        output < 0
            ? context.input(index)
            : context.ChooseOrder(output, OutputOrder(context, output, order, has_pieces[index]));
    piece_strides.push_back(has_pieces[index] ? layout.strides[0] : 0);
    if (has_pieces[index])
      layout = {layout.dtype, SubDims(layout.shape, 1), SubDims(layout.strides, 1)};
    strides.push_back(layout.BroadcastStrides(shape));
    const DType dtype = layout.dtype == DType::kBool ? DType::kFloat32 : layout.dtype;
    if (layout.count() == Product(shape) && SizeOf(dtype) < SizeOf(narrowest)) narrowest = dtype;
  }

  // A lane holds a vector of each value that its results have, and too many leave room for few
  // lanes.
  constexpr int kMostWideInputs = 6;
  const auto is_held = [&](ValueId value) {
    return IsPerResult(body.shape(value)) && Product(body.shape(value)) > 1;
  };
  if (!terms_are_adjacent && !term_axes.empty() && SizeOf(narrowest) < 4 &&
      std::ranges::count_if(body.inputs, is_held) > kMostWideInputs)
    narrowest = DType::kFloat32;
  const Loops loops(shape, terms_are_adjacent ? term_axes : result_axes, strides);
  if (!loops.shape.empty()) width = VectorWidth(narrowest, loops.shape.back());
}

bool ChainLayout::IsPerResult(const Dims& value_shape) const {
  return value_shape.size() <= kept.size() &&
         std::equal(value_shape.rbegin(), value_shape.rend(), kept.rbegin(),
                    [](int64_t size, int64_t own) { return size == 1 || size == own; });
}

bool ChainLayout::IsVector(size_t operand) const {
  if (width == 1) return false;
  const Loops along(shape, terms_are_adjacent ? term_axes : result_axes, {strides[operand]});
  const Loops across(shape, terms_are_adjacent ? result_axes : term_axes, {strides[operand]});
  const Dims others = Join(SubDims(along.strides[0], 0, -1), across.strides[0]);
  const auto is_whole = [&](int64_t stride) { return stride % width == 0; };
  return along.strides[0].back() == 1 && std::ranges::all_of(others, is_whole) &&
         is_whole(piece_strides[operand]);
}

}  // namespace ortt::gpu
