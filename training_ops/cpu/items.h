// Divides a kernel's work into items that are independent, so that it can skip those that no result
// needs and those whose gradient is zero.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/runtime/provider.h"

namespace ortt::cpu {

class Items {
 public:
  using Inputs = std::vector<std::optional<Layout>>;

  // Read in row-major order, each layout has an equal run of elements for each item in turn. Every
  // item reads the whole of an input that has no layout here. Outputs are dense in that order, but
  // one that items add to is broadcast over them.
  Items(int64_t count, Inputs inputs, const std::vector<Layout>& outputs, int threads);

  // Makes the items, and sets the kernel's demand rule to theirs.
  static std::shared_ptr<const Items> Declare(KernelContext& context, int64_t count, Inputs inputs,
                                              const std::vector<Layout>& outputs);

  Demand DemandFor(std::span<const Region> outputs) const;

  // The items that this call must compute.
  Region Needed(const KernelArgs& args) const;
  // The items for which an input is known to be zero.
  Region ZeroIn(const KernelArgs& args, int input) const;

  // After the kernel has run: writes ones to the results of the items that were not needed, and
  // zeros to those of `zeros`, which it has skipped too.
  void FillSkipped(const KernelArgs& args, const Region& zeros = {}) const;

 private:
  // The leading axes of an operand that are evenly spaced in memory.
  struct Rows {
    explicit Rows(const Layout& layout);

    int64_t count = 1;
    int64_t elements;    // Of each row, counting those that repeat.
    int64_t stride;      // In bytes.
    Layout::Range span;  // Of the first row.
  };

  struct Output {
    Rows rows;
    DType dtype;
  };

  int64_t ElementsOfItem(const Rows& rows) const { return rows.count * rows.elements / count_; }
  Region ItemsOf(const Rows& rows, const Region& numbers) const;
  Region Fill(const KernelArgs& args, int output, const Region& items, double value) const;

  int64_t count_;
  Inputs inputs_;
  std::vector<Output> outputs_;
  int threads_;
  bool tells_zeros_;
};

}  // namespace ortt::cpu
