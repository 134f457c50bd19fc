#include "core/runtime/preferred_orders.h"

namespace ortt {
namespace {

void Prefer(const ValueIds& values, std::span<const Dims> wanted, std::vector<Dims>& orders) {
  for (size_t index = 0; index < values.size(); ++index) {
    if (!wanted[index].empty()) orders[values[index]] = wanted[index];
  }
}

void CarryBack(const Graph& graph, const Registry& registry, const Device& device, const Node& node,
               std::vector<Dims>& orders) {
  if (node.op == kBlock) {
    const Graph& body = *node.attributes.Get<Subgraph>("body");
    const std::vector<Dims> inner =
        FindPreferredOrders(body, registry, device, OrdersOf(node.outputs, orders));
    return Prefer(node.inputs, OrdersOf(body.inputs, inner), orders);
  }
  if (const auto& input_order = registry.Get(node.op).input_order) {
    const int64_t rank = std::ssize(graph.shape(node.inputs[0]));
    const Dims order = input_order(node.attributes, rank, orders[node.outputs[0]]);
    return Prefer({node.inputs[0]}, std::span(&order, 1), orders);
  }
  for (const ValueId output : node.outputs) {
    if (orders[output].empty()) continue;
    for (const ValueId input : node.inputs) {
      if (input != kNoValue && graph.shape(input) == graph.shape(output))
        orders[input] = orders[output];
    }
  }
  for (int index = 0; index < std::ssize(node.inputs); ++index) {
    if (Dims order = device.OrderOfInput(graph, node, index); !order.empty())
      orders[node.inputs[index]] = std::move(order);
  }
}

}  // namespace

std::vector<Dims> FindPreferredOrders(const Graph& graph, const Registry& registry,
                                      const Device& device, std::span<const Dims> of_outputs) {
  std::vector<Dims> orders(graph.values.size());
  Prefer(graph.outputs, of_outputs, orders);
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node)
    CarryBack(graph, registry, device, *node, orders);
  return orders;
}

std::vector<Dims> OrdersOf(const ValueIds& values, const std::vector<Dims>& orders) {
  std::vector<Dims> chosen;
  chosen.reserve(values.size());
  for (const ValueId value : values) chosen.push_back(orders[value]);
  return chosen;
}

}  // namespace ortt
