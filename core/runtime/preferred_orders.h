// Which order of axes would spare each value's readers a copy.
#pragma once

#include <span>
#include <vector>

#include "core/runtime/provider.h"

namespace ortt {

// Propagates the orders wanted for a specialised graph's outputs back through the nodes that may
// keep a layout. Returns an order for each value. An empty order means no preference.
std::vector<Dims> FindPreferredOrders(const Graph& graph, const Registry& registry,
                                      const Device& device, std::span<const Dims> of_outputs);

// The entries of `orders` for `values`.
std::vector<Dims> OrdersOf(const ValueIds& values, const std::vector<Dims>& orders);

}  // namespace ortt
