#include "core/runtime/planner.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/runtime/demand.h"
#include "core/runtime/draft_plan.h"
#include "core/runtime/preferred_orders.h"
#include "core/runtime/schedule.h"

namespace ortt {
namespace {

using Kind = Buffer::Kind;

// A copy runs whole, but what it copies to places that are not needed is not needed either. The
// axes of `from` are in the order of the copy's memory.
std::shared_ptr<const Reading> ReadingOfCopy(const Layout& from) {
  const auto rule = [from](const KernelArgs&, std::span<const Region> outputs) {
    return Demand{
        .inputs = {Footprint(from, outputs[0].BlocksTouched(from.count(), SizeOf(from.dtype)))}};
  };
  return std::make_shared<const Reading>(Reading{{Footprint(from)}, rule});
}

bool IsOwning(Ownership ownership) {
  return ownership == Ownership::kOwned || ownership == Ownership::kDense;
}

class Planner final : public KernelContext {
 public:
  Planner(Graph graph, std::span<const Dims> output_orders, const Target& target)
      : graph_(std::move(graph)),
        target_(target),
        builder_(target.registry, graph_),
        preferred_(FindPreferredOrders(graph_, target.registry, *target.device, output_orders)),
        placed_(graph_.values.size()) {}

  Plan Make(std::span<const Tensor> inputs, std::span<const Ownership> ownership) && {
    plan_.device = target_.device->memory();
    for (size_t index = 0; index < inputs.size(); ++index) {
      const int buffer = AddBuffer({Kind::kInput});
      if (!inputs[index]) continue;
      const Layout& layout = inputs[index].layout();
      placed_[graph_.inputs[index]] = {{buffer}, layout};
      ORTT_CHECK(!inputs[index].memory() || inputs[index].memory() == plan_.device,
                 "the input '{}' is on another device", graph_.values[graph_.inputs[index]].name);
      plan_.buffers[buffer].is_on_device = inputs[index].memory() != nullptr;
      plan_.buffers[buffer].bytes = layout.bytes();
      plan_.buffers[buffer].is_donated =
          graph_.values[graph_.inputs[index]].is_donated && layout.IsDense(layout.Order());
    }
    AddNodes();
    plan_.outputs.resize(graph_.outputs.size());
    using enum Ownership;
    for (const Ownership turn : {kOwned, kDense, kPrivate, kPartial, kBorrowed}) {
      for (size_t index = 0; index < graph_.outputs.size(); ++index) {
        if (ownership[index] == turn && graph_.outputs[index] != kNoValue) Export(index, turn);
      }
    }
    PlanDemand(plan_, draft_.offers);
    if (plan_.device) ScheduleForDevice(plan_, draft_.offers, *target_.device);
    PlanMemory(plan_, draft_.offers);
    return std::move(plan_);
  }

  const Call& call() const override { return call_; }
  int threads() const override { return target_.threads; }
  Layout input(int index) const override { return inputs_.at(index).layout; }
  Layout output(int index) const override { return outputs_.at(index); }
  Dims PreferredOrder(int index) const override { return preferred_[node_->outputs[index]]; }
  void AllowInPlace(int output, int input) override { in_place_.emplace_back(output, input); }

  Layout RequireOrder(int index, const Dims& order) override {
    Placed& current = inputs_.at(index);
    if (!current.layout.IsDense(order)) {
      const auto [copy, is_new] =
          copies_.try_emplace({node_->inputs[index], order, IsOnDevice(current)});
      if (is_new) copy->second = Copy(current, order);
      current = copy->second;
    }
    return current.layout = Layout::Dense(current.layout.dtype, current.layout.shape, order);
  }

  Layout ChooseOrder(int index, const Dims& order) override {
    Layout& layout = outputs_.at(index);
    return layout = Layout::Dense(layout.dtype, layout.shape, order);
  }

  void SetDemandRule(DemandRule rule, std::vector<int> consulted) override {
    reading_.rule = std::move(rule);
    reading_.consulted = std::move(consulted);
  }

  int64_t Scratch(int64_t bytes) override {
    return std::exchange(scratch_bytes_, scratch_bytes_ + RoundUp(bytes, kAlignment));
  }

  void SupplyOutputs() override { supplies_outputs_ = true; }

  int AddCheck(CheckError error) override {
    if (plan_.verdicts < 0)
      plan_.verdicts = AddBuffer({.kind = Kind::kOwnBlock, .is_on_device = true});
    const Layout layout = Layout::RowMajor(DType::kInt64, {2});
    int64_t& bytes = plan_.buffers[plan_.verdicts].bytes;
    inputs_.push_back({{plan_.verdicts, std::exchange(bytes, bytes + layout.bytes())}, layout});
    plan_.checks.push_back({std::move(error), description_});
    return static_cast<int>(inputs_.size() - 1);
  }

  void NameMethod(std::string_view method) override { description_ += Format(" using {}", method); }

 private:
  int AddBuffer(Buffer buffer) {
    plan_.buffers.push_back(std::move(buffer));
    return static_cast<int>(plan_.buffers.size() - 1);
  }

  int AddTemporary(int64_t bytes, bool is_on_device) {
    return AddBuffer({.kind = Kind::kArena, .bytes = bytes, .is_on_device = is_on_device});
  }

  Placed AddTemporary(const Layout& layout, bool is_on_device) {
    return {{AddTemporary(layout.bytes(), is_on_device)}, layout};
  }

  bool IsOnDevice(const Placed& placed) const {
    return plan_.buffers[placed.place.buffer].is_on_device;
  }

  Placed Find(ValueId value) {
    if (value == kNoValue) return {};
    if (const Tensor& constant = graph_.values[value].constant;
        constant && placed_[value].place.buffer < 0) {
      placed_[value] = {{AddBuffer({.kind = Kind::kConstant, .constant = constant})},
                        constant.layout()};
    }
    return placed_[value];
  }

  Placed Copy(const Placed& from, const Dims& order) {
    Placed to =
        AddTemporary(Layout::Dense(from.layout.dtype, from.layout.shape, order), IsOnDevice(from));
    const std::string what = ToString(to.layout.dtype, to.layout.shape);
    plan_.steps.push_back({
        .kernel = (IsOnDevice(from) ? target_.device : target_.cpu)
                      ->PrepareCopy(from.layout, to.layout, target_.threads),
        .inputs = {from.place},
        .outputs = {to.place},
        .label = {"Copy", Format("a copy of {} for {}", what, description_)},
        .reading = ReadingOfCopy(from.layout.Permuted(order)),
        .site = IsOnDevice(from) ? Step::Site::kDevice : Step::Site::kHost,
    });
    return to;
  }

  // Copies a value from the host to the device, or back. Views of the same bytes share one copy.
  Placed Move(Placed from) {
    if (const Tensor& constant = plan_.buffers[from.place.buffer].constant) {
      const View view = {from.layout, from.place.offset / SizeOf(from.layout.dtype)};
      const Tensor copy = plan_.device->CopyOfConstant(constant.Viewed(view));
      return {{AddBuffer({.kind = Kind::kConstant, .constant = copy, .is_on_device = true})},
              from.layout};
    }
    if (from.layout.Span().bytes > 2 * from.layout.bytes()) from = Copy(from, from.layout.Order());
    const auto [first, bytes] = from.layout.Span();
    const Place source = {from.place.buffer, from.place.offset + first};
    const auto [entry, is_new] = moved_.try_emplace({source.buffer, source.offset, bytes});
    if (is_new)
      entry->second = AddMove(source, bytes, ToString(from.layout.dtype, from.layout.shape));
    return {{entry->second, -first}, from.layout};
  }

  int AddMove(Place source, int64_t bytes, const std::string& what) {
    const bool is_upload = !plan_.buffers[source.buffer].is_on_device;
    const int target = AddTemporary(bytes, is_upload);
    const std::string description =
        Format("a copy of {} to the {} for {}", what, is_upload ? "device" : "host", description_);
    const auto copy = [bytes, is_upload, device = plan_.device](const KernelArgs& args) {
      if (bytes == 0) return;
      is_upload ? device->Write(args.in(0), args.out(0), bytes)
                : device->Read(args.in(0), args.out(0), bytes);
    };
    plan_.steps.push_back({.kernel = copy,
                           .inputs = {source},
                           .outputs = {{target}},
                           .label = {"Transfer", description},
                           .site = is_upload ? Step::Site::kHost : Step::Site::kDownload});
    plan_.placement.copies.push_back(description);
    return target;
  }

  // Decides where the node runs, and moves its inputs there, except sizes, which no kernel reads.
  bool ChooseDevice(const OpDef& def) {
    if (!plan_.device) return false;
    const bool is_on_device = target_.device->Takes(call_);
    for (int index = 0; index < std::ssize(inputs_); ++index) {
      Placed& input = inputs_[index];
      if (input.place.buffer < 0 || def.IsSizeInput(index)) continue;
      if (IsOnDevice(input) != (is_on_device && !target_.device->ReadsFromHost(call_, index)))
        input = Move(input);
    }
    const std::vector<Node> alone = {*node_};
    const bool is_fused = node_->attributes.Has("body");
    for (const Node& member : is_fused ? node_->attributes.Get<Subgraph>("body")->nodes : alone) {
      if (is_on_device) {
        ++plan_.placement.device_nodes;
      } else {
        plan_.placement.cpu_nodes.push_back(member.name);
      }
    }
    return is_on_device;
  }

  void AddNodes() {
    for (const Node& node : graph_.nodes) {
      if (node.op == kBlock) {
        AddBlock(node);
        continue;
      }
      description_ = Describe(graph_, node);
      try {
        Add(node);
      } catch (const Error& error) {
        throw error.At(description_);
      }
    }
  }

  void AddBlock(const Node& node) {
    const Graph& body = *node.attributes.Get<Subgraph>("body");
    const auto& names = node.attributes.Get<std::vector<std::string>>("names");
    const std::vector<Dims> orders = OrdersOf(node.outputs, preferred_);
    std::vector<Placed> inputs;
    std::vector<Dims> layouts = orders;
    for (const ValueId value : node.inputs)
      layouts.push_back(inputs.emplace_back(Find(value)).layout.strides);
    const auto [block, is_new] = blocks_.try_emplace({&body, std::move(layouts)});
    try {
      if (is_new) block->second = Planner(body, orders, target_).MakeBlock(inputs);
    } catch (const Error& error) {
      throw Error(error.kind(), WithNodeName(error.what(), names));
    }
    std::vector<Placed> outputs = Splice(block->second, inputs, names, draft_);
    for (size_t index = 0; index < outputs.size(); ++index)
      placed_[node.outputs[index]] = std::move(outputs[index]);
  }

  DraftPlan MakeBlock(std::span<const Placed> inputs) && {
    for (size_t index = 0; index < inputs.size(); ++index)
      placed_[graph_.inputs[index]] = {{AddBuffer({Kind::kInput})}, inputs[index].layout};
    AddNodes();
    for (const ValueId value : graph_.outputs) draft_.outputs.push_back(Find(value));
    // Each layer gets a copy of the steps, so share the kernels, which may hold large tables.
    for (Step& step : plan_.steps) {
      step.kernel = [shared = std::make_shared<const Kernel>(std::move(step.kernel))](
                        const KernelArgs& args) { (*shared)(args); };
    }
    return std::move(draft_);
  }

  void Add(const Node& node) {
    node_ = &node;
    call_ = builder_.CallOf(node);
    inputs_.clear();
    for (const ValueId value : node.inputs) inputs_.push_back(Find(value));
    if (const OpDef& def = target_.registry.Get(node.op); def.view) {
      AddView(def);
    } else {
      AddKernel(def);
    }
  }

  void AddView(const OpDef& def) {
    const Dims& shape = graph_.shape(node_->outputs[0]);
    std::optional<View> view = def.view(call_, input(0), shape);
    if (!view) view = def.view(call_, RequireRowMajor(0), shape);
    Place place = inputs_[0].place;
    place.offset += view.value().offset * SizeOf(view->layout.dtype);
    placed_[node_->outputs[0]] = {place, std::move(view->layout)};
  }

  void AddKernel(const OpDef& def) {
    const bool is_on_device = ChooseDevice(def);
    outputs_.clear();
    in_place_.clear();
    scratch_bytes_ = 0;
    supplies_outputs_ = false;
    reading_ = {.is_check = def.has_effects};
    for (const ValueId value : node_->outputs) {
      outputs_.push_back(Layout::RowMajor(graph_.values[value].dtype, graph_.shape(value)));
    }
    Step step{.kernel = (is_on_device ? target_.device : target_.cpu)->Prepare(*this),
              .label = {def.profiled_as.empty() ? def.name : def.profiled_as, description_},
              .site = is_on_device ? Step::Site::kDevice : Step::Site::kHost};
    for (const auto& [place, layout] : inputs_) {
      step.inputs.push_back(place);
      reading_.inputs.push_back(place.buffer < 0 ? Region() : Footprint(layout));
    }
    step.reading = std::make_shared<const Reading>(std::move(reading_));
    for (size_t index = 0; index < outputs_.size(); ++index) {
      placed_[node_->outputs[index]] = AddTemporary(outputs_[index], is_on_device);
      step.outputs.push_back(placed_[node_->outputs[index]].place);
      plan_.buffers.back().is_supplied = supplies_outputs_;
    }
    if (scratch_bytes_ > 0) step.scratch = {AddTemporary(scratch_bytes_, is_on_device)};
    for (const auto& [output, input] : in_place_) {
      if (!MayOverwrite(inputs_[input], outputs_[output])) continue;
      draft_.offers.push_back({static_cast<int>(plan_.steps.size()), step.outputs[output].buffer,
                               step.inputs[input].buffer});
    }
    plan_.steps.push_back(std::move(step));
  }

  // Both must have the same layout, and the kernel must read that memory through no other input.
  bool MayOverwrite(const Placed& input, const Layout& output) const {
    const auto readers = std::ranges::count_if(
        inputs_, [&](const Placed& other) { return other.place.buffer == input.place.buffer; });
    return readers == 1 && input.place.offset == 0 && input.layout.dtype == output.dtype &&
           input.layout.shape == output.shape && input.layout.IsDense(output.Order());
  }

  bool Satisfies(const Placed& placed, Ownership ownership) const {
    const Buffer& buffer = plan_.buffers[placed.place.buffer];
    const Layout& layout = placed.layout;
    if (ownership == Ownership::kBorrowed) return true;
    if (buffer.kind == Kind::kInput || owned_.contains(placed.place.buffer)) return false;
    if (IsOwning(ownership)) {
      return buffer.kind == Kind::kArena && buffer.bytes == layout.bytes() &&
             (ownership == Ownership::kDense ? layout.IsDense(layout.Order())
                                             : layout.IsRowMajor());
    }
    return std::ranges::all_of(layout.strides, [](auto s) { return s >= 0; });
  }

  void Export(size_t index, Ownership ownership) {
    description_ = Format("the output '{}'", graph_.values[graph_.outputs[index]].name);
    const bool is_saved = ownership == Ownership::kPrivate || ownership == Ownership::kPartial;
    Placed placed = Find(graph_.outputs[index]);
    if (!Satisfies(placed, ownership)) placed = Copy(placed, Iota(placed.layout.rank()));
    // A constant that backward needs, such as a table of positions, goes to the device only once.
    if (const Tensor& constant = plan_.buffers[placed.place.buffer].constant;
        constant && plan_.device && placed.layout.count() > kMostElementsToCompare &&
        !IsOnDevice(placed) && is_saved)
      placed = Move(placed);
    if (IsOwning(ownership)) {
      owned_.insert(placed.place.buffer);
      if (placed.layout.IsRowMajor())
        placed.layout = Layout::RowMajor(placed.layout.dtype, placed.layout.shape);
    }
    Buffer& buffer = plan_.buffers[placed.place.buffer];
    if (buffer.kind == Kind::kArena) buffer.kind = Kind::kOwnBlock;
    plan_.outputs[index] = {placed.place, std::make_shared<const Layout>(std::move(placed.layout)),
                            ownership == Ownership::kPartial};
  }

  Graph graph_;
  const Target& target_;
  Builder builder_;
  std::vector<Dims> preferred_;
  std::vector<Placed> placed_;
  std::map<std::tuple<ValueId, Dims, bool>, Placed> copies_;
  std::map<std::tuple<int, int64_t, int64_t>, int> moved_;  // By buffer, first byte and size.
  std::set<int> owned_;
  std::map<std::pair<const Graph*, std::vector<Dims>>, DraftPlan> blocks_;  // By body and layouts.
  DraftPlan draft_;
  Plan& plan_ = draft_.plan;

  // The node that is being prepared.
  const Node* node_ = nullptr;
  Call call_;
  std::string description_;
  std::vector<Placed> inputs_;
  std::vector<Layout> outputs_;
  std::vector<std::pair<int, int>> in_place_;
  int64_t scratch_bytes_ = 0;
  bool supplies_outputs_ = false;
  Reading reading_;
};

}  // namespace

Plan MakePlan(Graph graph, std::span<const Tensor> inputs, std::span<const Ownership> ownership,
              const Target& target) {
  std::vector<Dims> orders(graph.outputs.size());
  for (size_t index = 0; index < orders.size(); ++index) {
    if (graph.outputs[index] != kNoValue && ownership[index] == Ownership::kOwned)
      orders[index] = Iota(std::ssize(graph.shape(graph.outputs[index])));
  }
  return Planner(std::move(graph), orders, target).Make(inputs, ownership);
}

}  // namespace ortt
