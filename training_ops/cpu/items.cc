#include "training_ops/cpu/items.h"

#include <algorithm>

#include "core/base/switches.h"
#include "training_ops/cpu/parallel.h"

namespace ortt::cpu {

Items::Rows::Rows(const Layout& layout) {
  int64_t axis = 0, step = 0;
  for (; axis < layout.rank(); ++axis) {
    const int64_t size = layout.shape[axis], own = layout.strides[axis];
    if (size == 1) continue;
    if (own <= 0 || (count > 1 && step != size * own)) break;
    count *= size;
    step = own;
  }
  const Layout row = {layout.dtype, SubDims(layout.shape, axis), SubDims(layout.strides, axis)};
  elements = row.count();
  span = row.Span();
  stride = count > 1 ? step * SizeOf(layout.dtype) : span.bytes;
}

Items::Items(int64_t count, Inputs inputs, const std::vector<Layout>& outputs, int threads)
    : count_(count),
      inputs_(std::move(inputs)),
      threads_(threads),
      tells_zeros_(IsEnabled("skip-zero-rows")) {
  for (const Layout& layout : outputs) outputs_.push_back({Rows(layout), layout.dtype});
}

std::shared_ptr<const Items> Items::Declare(KernelContext& context, int64_t count, Inputs inputs,
                                            const std::vector<Layout>& outputs) {
  auto items = std::make_shared<const Items>(count, std::move(inputs), outputs, context.threads());
  context.SetDemandRule(
      [items](const KernelArgs&, std::span<const Region> needed) {
        return items->DemandFor(needed);
      },
      {});
  return items;
}

// The items that have an element in one of these rows.
Region Items::ItemsOf(const Rows& rows, const Region& numbers) const {
  return numbers.Scaled(rows.elements).BlocksTouched(count_, ElementsOfItem(rows));
}

Demand Items::DemandFor(std::span<const Region> outputs) const {
  Region items;
  for (size_t index = 0; index < outputs.size(); ++index) {
    const Rows& rows = outputs_[index].rows;
    items = items | ItemsOf(rows, outputs[index].BlocksTouched(rows.count, rows.stride));
  }
  // A sum gets all its terms or none, even if it is not needed itself.
  for (const auto& [rows, dtype] : outputs_) {
    if (const int64_t each = ElementsOfItem(rows); rows.elements > each)
      items = ItemsOf(rows, items.Scaled(each).BlocksTouched(rows.count, rows.elements));
  }
  if (items.Covers(0, count_)) return {};
  Demand demand;
  for (const std::optional<Layout>& input : inputs_) {
    demand.inputs.emplace_back();
    if (input) demand.inputs.back() = Footprint(*input, items.Scaled(input->count() / count_));
  }
  demand.items = std::move(items);
  return demand;
}

Region Items::Needed(const KernelArgs& args) const {
  return args.sparsity->needed().value_or(Region(0, count_));
}

Region Items::ZeroIn(const KernelArgs& args, int input) const {
  const Region bytes = args.sparsity->ZerosOf(input);
  if (bytes.empty() || !inputs_[input]) return {};
  const Rows rows(*inputs_[input]);
  const int64_t each = ElementsOfItem(rows);
  return bytes.Shifted(-rows.span.first)
      .BlocksInside(rows.count, rows.span.bytes, rows.stride)
      .Scaled(rows.elements)
      .BlocksInside(count_, each, each);
}

// Writes the rows that lie wholly within the items, and returns their bytes.
Region Items::Fill(const KernelArgs& args, int output, const Region& items, double value) const {
  if (items.empty()) return {};
  const auto& [rows, dtype] = outputs_[output];
  Region bytes = items.Scaled(ElementsOfItem(rows))
                     .BlocksInside(rows.count, rows.elements, rows.elements)
                     .Scaled(rows.stride);
  const Tensor scalar = Tensor::Scalar(dtype, value);
  VisitWidth(dtype, [&]<typename T>(T) {
    const T bits = *scalar.data<T>();
    Workers(threads_, bytes.count() / 8).Over(bytes, kAlignment, [&](int, auto begin, auto end) {
      std::byte* const data = args.out<std::byte>(output);
      std::fill(reinterpret_cast<T*>(data + begin), reinterpret_cast<T*>(data + end), bits);
    });
  });
  return bytes;
}

void Items::FillSkipped(const KernelArgs& args, const Region& zeros) const {
  if (!args.sparsity->needed() && zeros.empty()) return;
  const Region unneeded = Region(0, count_) - Needed(args), zero = zeros - unneeded;
  for (int output = 0; output < std::ssize(outputs_); ++output) {
    Fill(args, output, unneeded, 1);
    Region bytes = Fill(args, output, zero, 0);
    if (tells_zeros_) args.sparsity->NoteZerosOfOutput(output, std::move(bytes));
  }
  args.sparsity->NoteSkipped(static_cast<double>(unneeded.count() + zero.count()) /
                             static_cast<double>(count_));
}

}  // namespace ortt::cpu
