// A graph made ready for one set of input layouts: a flat list of kernel calls over placed memory.
#pragma once

#include <memory>
#include <vector>

#include "core/runtime/placement.h"
#include "core/runtime/profile.h"
#include "core/runtime/provider.h"

namespace ortt {

// What the receiver of an output may assume about its memory.
enum class Ownership {
  kBorrowed,  // Nothing. It may be any view, even of an input.
  kPrivate,   // It has no negative stride, and shares no memory with an input or an owned output.
  kPartial,   // The same, but it may hold ones where the other outputs do not depend on it.
  kOwned,     // It is row-major, and shares its memory with no other owned or private output.
  kDense,     // The same, but its axes may lie in any order.
};

struct Buffer {
  enum class Kind { kInput, kConstant, kArena, kOwnBlock };

  Kind kind = Kind::kArena;
  int64_t bytes = 0;
  int first_step = -1;
  int last_step = -1;
  int64_t arena_offset = 0;
  Tensor constant;
  bool is_donated = false;  // An input that a result may overwrite.
  bool is_on_device = false;
  bool is_supplied = false;  // The kernel that writes it also allocates it.
};

// What a step reads. The copies of a step in a model's repeated layers share it.
struct Reading {
  std::vector<Region> inputs;  // The bytes of each, when the step runs whole.
  DemandRule rule;
  std::vector<int> consulted;  // The inputs whose contents the rule asks for.
  bool is_check = false;       // The step exists to fail on bad data.
};

// A check of data that a device makes. `description` is that of its node.
struct DeviceCheck {
  CheckError error;
  std::string description;
};

struct Step {
  // kDevice is a step that only queues work on the plan's device.
  enum class Site : uint8_t { kHost, kDevice, kDownload };

  Kernel kernel;
  std::vector<Place> inputs;
  std::vector<Place> outputs;
  Place scratch;
  std::vector<int> allocates;  // The kOwnBlock buffers to allocate before this step.
  std::vector<int> releases;   // The kOwnBlock and input buffers that are last used here.
  StepLabel label;
  std::shared_ptr<const Reading> reading;
  std::vector<int> known_inputs;  // Those of the consulted inputs that are computed in time.
  Site site = Site::kHost;
};

struct Plan {
  struct Output {
    Place place;
    std::shared_ptr<const Layout> layout;  // Null for an absent output.
    bool is_partial = false;
  };

  std::vector<Buffer> buffers;  // The inputs come first.
  std::vector<Step> steps;
  std::vector<Output> outputs;
  int64_t arena_bytes = 0;
  int64_t device_arena_bytes = 0;
  DeviceMemory* device = nullptr;
  Placement placement;          // Empty if there is no device.
  bool changes_inputs = false;  // If so, a run must not be interrupted.

  int64_t first_skipping_step = -1;  // See demand.h. It is -1 if every step runs whole.

  std::vector<DeviceCheck> checks;  // In the order of the graph's nodes.
  int verdicts = -1;                // The buffer with a Verdict for each check.

  // If there is a replayer, it runs the steps from that one on.
  std::shared_ptr<Replayer> replayer;
  int64_t first_replayed_step = 0;

  // Drops each input after its last use, which frees it unless the caller holds it too.
  // `allocator` is for the host's memory. The device may still be at work on the results.
  // `names` are those of the nodes that the labels give by number.
  Tensors Run(Tensors inputs, Allocator& allocator, Profile* profile,
              std::span<const std::string> names = {}) const;

  // What Run would return. Only the constants among these tensors have memory.
  Tensors PreviewOutputs() const;

  // A run's peak memory beyond its inputs. Inputs marked in `is_freed` are freed after last use.
  int64_t PeakBytes(const std::vector<bool>& is_freed) const;
  int64_t OutputBytes() const;

  bool Checks(const Step& step) const;
  int64_t BytesWritten(const Step& step) const;
};

}  // namespace ortt
