// What a kernel is told, and tells, about the parts of its work that it can leave out. A kernel
// divides its work into items of its own choice, such as the rows of a product.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/tensor/region.h"

namespace ortt {

// What a kernel will compute and read, given what is needed of its outputs.
struct Demand {
  std::optional<Region> items;  // Nothing if it will compute them all.
  // The bytes that it will read of each input. An input that is left out here is read whole.
  std::vector<std::optional<Region>> inputs;
};

// Where a tensor lies in a plan's memory.
struct Place {
  int buffer = -1;     // -1 for an omitted input.
  int64_t offset = 0;  // In bytes.
};

// It lasts for one kernel call. Regions of a tensor are in bytes from its first element.
class Sparsity {
 public:
  // `zeros` has an entry for each of the plan's buffers.
  Sparsity(std::span<const Place> inputs, std::span<const Place> outputs, std::span<Region> zeros,
           std::optional<Region> needed)
      : inputs_(inputs), outputs_(outputs), zeros_(zeros), needed_(std::move(needed)) {}

  // The `items` of the kernel's Demand.
  const std::optional<Region>& needed() const { return needed_; }

  // Where an input is known to be zero. Only the zeros of gradients are ever noted.
  Region ZerosOf(int input) const {
    return zeros_[inputs_[input].buffer].Shifted(-inputs_[input].offset);
  }
  void NoteZerosOfInput(int input, const Region& bytes) {
    Region& known = zeros_[inputs_[input].buffer];
    known = known | bytes.Shifted(inputs_[input].offset);
  }
  void NoteZerosOfOutput(int output, Region bytes) {
    of_outputs_.resize(outputs_.size());
    of_outputs_[output] = std::move(bytes);
  }

  // For profiles: the fraction of its work that the kernel has left out.
  void NoteSkipped(double share) { skipped_ = share; }
  double skipped() const { return skipped_; }

  // After the call, replaces what was known of the buffers that the kernel has written.
  void Commit() {
    for (size_t index = 0; index < outputs_.size(); ++index)
      zeros_[outputs_[index].buffer] =
          of_outputs_.empty() ? Region() : std::move(of_outputs_[index]);
  }

 private:
  std::span<const Place> inputs_, outputs_;
  std::span<Region> zeros_;
  std::optional<Region> needed_;
  std::vector<Region> of_outputs_;
  double skipped_ = 0;
};

}  // namespace ortt
