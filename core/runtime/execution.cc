// One run of a plan: its memory, its steps in order, and the verdict of the device's checks.
#include "core/base/sanitizer.h"
#include "core/runtime/demand.h"
#include "core/runtime/interrupts.h"
#include "core/runtime/plan.h"

namespace ortt {
namespace {

class Execution {
 public:
  Execution(const Plan& plan, Tensors inputs, Allocator& allocator, Profile* profile,
            std::span<const std::string> names)
      : plan_(plan),
        allocator_(allocator),
        profile_(profile),
        names_(names),
        arena_(plan.arena_bytes > 0 ? allocator.Allocate(plan.arena_bytes) : nullptr),
        device_arena_(plan.device_arena_bytes > 0 ? plan.device->Allocate(plan.device_arena_bytes)
                                                  : nullptr),
        held_(plan.buffers.size()),
        zeros_(plan.buffers.size()) {
    Poison(arena_.get(), plan.arena_bytes);
    for (size_t index = 0; index < inputs.size(); ++index) held_[index] = inputs[index].storage();
    inputs.clear();
  }

  Tensors Run() && {
    const int64_t count = std::ssize(plan_.steps);
    const int64_t one_by_one = plan_.replayer && !profile_ ? plan_.first_replayed_step : count;
    try {
      for (int64_t index = 0; index < one_by_one; ++index) RunStep(index);
      if (one_by_one < count) Replay(one_by_one);
    } catch (const Error&) {
      // The device may have met bad data first, of which this error is then only a consequence.
      if (!verdicts_ && plan_.verdicts >= 0 && held_[plan_.verdicts]) RequestVerdicts();
      ThrowIfCheckFailed();
      throw;
    }
    ThrowIfCheckFailed();
    return Results();
  }

 private:
  void RunStep(int64_t index) {
    const Step& step = plan_.steps[index];
    if (!plan_.changes_inputs) Interruptible::Poll();
    if (index == plan_.first_skipping_step) {
      MarkKnownInputs(Unpoison);
      needed_ = FindNeededItems(plan_, [this](const Place& place) { return Address(place); });
      MarkKnownInputs(Poison);
    }
    Allocate(step);
    Call(index);
    if (plan_.verdicts >= 0 && index == plan_.buffers[plan_.verdicts].last_step) RequestVerdicts();
    for (const int buffer : step.releases) held_[buffer].reset();
  }

  // A recording holds addresses. So all memory is allocated before it, and none is freed within it.
  void Replay(int64_t first) {
    for (const Step& step : std::span(plan_.steps).subspan(first)) Allocate(step);
    Dims addresses = {reinterpret_cast<int64_t>(device_arena_.get())};
    for (size_t buffer = 0; buffer < held_.size(); ++buffer) {
      if (plan_.buffers[buffer].is_on_device)
        addresses.push_back(reinterpret_cast<int64_t>(held_[buffer].get()));
    }
    plan_.replayer->Run(addresses, [&] {
      for (int64_t index = first; index < std::ssize(plan_.steps); ++index) Call(index);
    });
    if (plan_.verdicts >= 0) RequestVerdicts();
  }

  void Allocate(const Step& step) {
    for (const int index : step.allocates) {
      const Buffer& buffer = plan_.buffers[index];
      if (buffer.is_supplied) continue;
      held_[index] = (buffer.is_on_device ? *plan_.device : allocator_).Allocate(buffer.bytes);
      if (index == plan_.verdicts) plan_.device->Clear(held_[index].get(), buffer.bytes);
    }
  }

  void Call(int64_t index) {
    const Step& step = plan_.steps[index];
    pointers_.clear();
    for (const Place& place : step.inputs) pointers_.push_back(Address(place));
    for (const Place& place : step.outputs) pointers_.push_back(Address(place));
    Sparsity sparsity(step.inputs, step.outputs, zeros_,
                      needed_.empty() ? std::nullopt : std::move(needed_[index]));
    std::vector<std::shared_ptr<void>> supplied;
    const KernelArgs args{pointers_.data(), pointers_.data() + step.inputs.size(),
                          Address(step.scratch), &sparsity, &supplied};
    MarkOperands(step, Unpoison);
    const auto label = [&] {
      return StepLabel{step.label.op, WithNodeName(step.label.description, names_)};
    };
    try {
      Profile::Time(profile_, label, [&] {
        step.kernel(args);
        if (profile_ && profile_->is_timed() && plan_.device) plan_.device->Synchronize();
      });
    } catch (const Error& error) {
      throw error.At(label().description);
    }
    for (size_t output = 0; output < supplied.size(); ++output)
      held_[step.outputs[output].buffer] = std::move(supplied[output]);
    if (!plan_.device) sparsity.Commit();
    if (profile_ && sparsity.skipped() > 0)
      profile_->AddToLast(Format(", skipping {:.0f}%", 100 * sparsity.skipped()));
    MarkOperands(step, Poison);
  }

  void RequestVerdicts() {
    verdicts_ =
        plan_.device->ReadLater(held_[plan_.verdicts].get(), plan_.buffers[plan_.verdicts].bytes);
  }

  void ThrowIfCheckFailed() {
    if (!verdicts_) return;
    std::vector<Verdict> verdicts(plan_.checks.size());
    std::exchange(verdicts_, nullptr)(verdicts.data());
    for (size_t index = 0; index < verdicts.size(); ++index) {
      const auto& [error, description] = plan_.checks[index];
      if (verdicts[index].has_failed != 0)
        throw error(verdicts[index].culprit).At(WithNodeName(description, names_));
    }
  }

  Tensors Results() const {
    Tensors results;
    results.reserve(plan_.outputs.size());
    for (const auto& [place, layout, is_partial] : plan_.outputs) {
      if (layout) {
        results.emplace_back(layout, std::shared_ptr<void>(Storage(place.buffer), Address(place)),
                             plan_.buffers[place.buffer].is_on_device ? plan_.device : nullptr);
      } else {
        results.emplace_back();
      }
    }
    return results;
  }

  const std::shared_ptr<void>& Storage(int index) const {
    const Buffer& buffer = plan_.buffers[index];
    if (buffer.kind == Buffer::Kind::kArena) return buffer.is_on_device ? device_arena_ : arena_;
    return buffer.kind == Buffer::Kind::kConstant ? buffer.constant.storage() : held_[index];
  }

  std::byte* Address(const Place& place) const {
    if (place.buffer < 0) return nullptr;
    return static_cast<std::byte*>(Storage(place.buffer).get()) +
           plan_.buffers[place.buffer].arena_offset + place.offset;
  }

  using Marker = void (*)(void*, int64_t);

  void Mark(const Place& place, Marker mark) const {
    if (place.buffer < 0) return;
    const Buffer& buffer = plan_.buffers[place.buffer];
    if (buffer.kind == Buffer::Kind::kArena && !buffer.is_on_device)
      mark(Address({place.buffer}), buffer.bytes);
  }

  // Applies `mark` to the step's own ranges of the host's arena. Under the sanitizer all the rest
  // is poisoned while a kernel runs, whether it is free or holds another tensor.
  void MarkOperands(const Step& step, Marker mark) const {
    if constexpr (!kIsSanitized) return;
    for (const std::vector<Place>& places : {step.inputs, step.outputs, {step.scratch}}) {
      for (const Place& place : places) Mark(place, mark);
    }
  }

  // The same for the masks and indices that demand rules read.
  void MarkKnownInputs(Marker mark) const {
    if constexpr (!kIsSanitized) return;
    for (const Step& step : std::span(plan_.steps).subspan(plan_.first_skipping_step)) {
      for (const int input : step.known_inputs) Mark(step.inputs[input], mark);
    }
  }

  const Plan& plan_;
  Allocator& allocator_;
  Profile* profile_;
  std::span<const std::string> names_;
  std::shared_ptr<void> arena_, device_arena_;
  std::vector<std::shared_ptr<void>> held_;  // For each buffer that is an input or its own block.
  std::vector<void*> pointers_;
  std::vector<std::optional<Region>> needed_;
  std::vector<Region> zeros_;
  DeviceMemory::PendingRead verdicts_;
};

}  // namespace

Tensors Plan::Run(Tensors inputs, Allocator& allocator, Profile* profile,
                  std::span<const std::string> names) const {
  return Execution(*this, std::move(inputs), allocator, profile, names).Run();
}

}  // namespace ortt
