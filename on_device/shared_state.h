// What a CheckpointState shares with its sessions.
#pragma once

#include "on_device/odtc.h"

namespace ortt::v1::on_device {

// Steps write over the parameters, the moments and the gradients, so these leave only as copies.
struct CheckpointState::Inner : DeviceCheckpoint {
  NamedTensors gradients;
};

}  // namespace ortt::v1::on_device
