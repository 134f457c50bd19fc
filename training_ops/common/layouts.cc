#include "training_ops/common/layouts.h"

#include <algorithm>
#include <map>

#include "training_ops/definitions/slicing.h"

namespace ortt {
namespace {

// Chooses the axis order that most of the inputs have in memory, not counting broadcast inputs. The
// order that the output's readers prefer breaks a tie.
Dims VoteOnOrder(const KernelContext& context, const Dims& shape) {
  std::map<Dims, int> votes = {{Iota(std::ssize(shape)), 0}};
  for (int index = 0; index < std::ssize(context.call().inputs); ++index) {
    const Layout input = context.input(index);
    bool is_whole = input.shape == shape;
    for (size_t axis = 0; is_whole && axis < shape.size(); ++axis) {
      is_whole = shape[axis] == 1 || input.strides[axis] != 0;
    }
    if (is_whole) votes[input.Order()] += 2;
  }
  if (const Dims preferred = context.PreferredOrder(0); preferred.size() == shape.size()) {
    ++votes[preferred];
  }
  return std::ranges::max_element(votes, {}, [](auto& entry) { return entry.second; })->first;
}

// Gives the output the axis order of `like`. A broadcast tensor has no meaningful order, so the
// output then stays row-major.
Layout FollowOrder(KernelContext& context, const Layout& like) {
  const bool repeats = std::ranges::find(like.strides, 0) != like.strides.end();
  return repeats ? context.output(0) : context.ChooseOrder(0, like.Order());
}

}  // namespace

FusedLayout::FusedLayout(KernelContext& context)
    : shape(context.call().attributes.Get<Dims>("shape")), order(VoteOnOrder(context, shape)) {
  for (int index = 0; index < std::ssize(context.call().inputs); ++index) {
    strides.push_back(context.input(index).BroadcastStrides(shape));
  }
  for (int index = 0; index < context.call().output_count; ++index) {
    const int64_t missing = std::ssize(shape) - context.output(index).rank();
    Dims own_order;
    for (const int64_t axis : order) {
      if (axis >= missing) own_order.push_back(axis - missing);
    }
    strides.push_back(context.ChooseOrder(index, own_order).BroadcastStrides(shape));
  }
}

std::vector<View> LayOutConcat(KernelContext& context) {
  View view{FollowOrder(context, context.input(0))};
  const int64_t axis =
      NormalizeAxis(context.call().attributes.Get<int64_t>("axis"), view.layout.rank());
  std::vector<View> views;
  for (const Value& part : context.call().inputs) {
    view.layout.shape = part.shape();
    views.push_back(view);
    view.offset += view.layout.shape[axis] * view.layout.strides[axis];
  }
  return views;
}

std::vector<View> LayOutSliceScatter(KernelContext& context) {
  const Layout base = context.input(0);
  const Layout output = FollowOrder(context, base.IsDense(base.Order()) ? base : context.input(1));
  context.AllowInPlace(0, 0);
  return {{output}, SliceOf(output, context.call(), 2)};
}

int64_t LayOutSoftmax(KernelContext& context) {
  const Layout input = context.input(0);
  const int64_t axis = NormalizeAxis(context.call().attributes.Int("axis", -1), input.rank());
  Dims order = input.Order();
  std::erase(order, axis);
  order.push_back(axis);
  context.RequireOrder(0, order);
  context.ChooseOrder(0, order);
  context.AllowInPlace(0, 0);
  return input.shape[axis];
}

void ChooseProductOrder(KernelContext& context) {
  const int64_t rank = context.output(0).rank();
  const bool folds_batch = context.input(1).rank() < rank;
  if (!folds_batch && context.PreferredOrder(0) == TransposedOrder(rank)) {
    context.ChooseOrder(0, TransposedOrder(rank));
  }
}

Dims BatchStrides(const Layout& operand, DimsView batch) {
  return Layout{operand.dtype, SubDims(operand.shape, 0, -2), SubDims(operand.strides, 0, -2)}
      .BroadcastStrides(batch);
}

Dims TransposedOrder(int64_t rank) {
  Dims order = Iota(rank);
  std::swap(order[rank - 2], order.back());
  return order;
}

Dims ChannelsInnermost(int64_t rank) {
  Dims order = Iota(rank);
  std::rotate(order.begin(), order.begin() + 1, order.end());
  return order;
}

}  // namespace ortt
