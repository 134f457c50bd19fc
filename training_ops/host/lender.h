// Lets the calling framework run convolutions and attention with its own kernels. Unlike host
// nodes, these are ordinary steps of a plan: pure, with shapes and layouts that planning chose.
#pragma once

#include <map>
#include <variant>

#include "core/runtime/provider.h"

namespace ortt {

class Lender {
 public:
  using Settings = std::map<std::string, std::variant<int64_t, double, Dims>>;
  // The inputs own no memory, and last only for the call. Any may be absent. It returns the memory
  // of each result, and queues its work where the device's other kernels go.
  using Function = std::function<std::vector<std::shared_ptr<void>>(const Tensors& inputs)>;

  virtual ~Lender() = default;

  // lender.cc gives each function's name, settings and inputs.
  virtual Function Lend(const std::string& name, const Settings& settings,
                        const std::vector<Layout>& results) const = 0;
};

// `provider`, but with the lender's kernels wherever they suit.
std::shared_ptr<const Provider> Borrowing(std::shared_ptr<const Provider> provider,
                                          std::shared_ptr<const Lender> lender);

}  // namespace ortt
