// What a CheckpointState shares with its sessions.
#pragma once

#include "on_device/odtc.h"

namespace ortt::v1::on_device {

// Steps write over the parameters, the moments and the gradients, so users get only copies of them.
// Sessions refer to the entries of those maps, which must therefore never be erased or replaced.
struct CheckpointState::Inner : DeviceCheckpoint {
  NamedTensors gradients;
};

}  // namespace ortt::v1::on_device
