// Where the nodes of a graph went, when a device shares the work with the CPU.
#pragma once

#include <string>
#include <vector>

namespace ortt {

// Only nodes that compute are counted, not views or the shape arithmetic that planning folds.
struct Placement {
  int device_nodes = 0;
  std::vector<std::string> cpu_nodes;  // By name.
  std::vector<std::string> copies;     // A description of each host-device copy.

  Placement& operator+=(const Placement& other) {
    device_nodes += other.device_nodes;
    cpu_nodes.insert(cpu_nodes.end(), other.cpu_nodes.begin(), other.cpu_nodes.end());
    copies.insert(copies.end(), other.copies.begin(), other.copies.end());
    return *this;
  }
};

}  // namespace ortt
