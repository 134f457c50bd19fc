// What recognition needs to know about a graph's values, in place of their shapes.
#pragma once

#include "core/autodiff/activity.h"

namespace ortt {

// The answers are those for the graph as it was given. A value that was added later gets "no".
class ValueFacts {
 public:
  ValueFacts(const Graph& graph, const Registry& registry, const ValueIds& wrt);

  // Whether its contents follow from constants and shapes alone.
  bool IsDataFree(Value x) const { return IsOld(x) && data_free_[x.id()]; }
  bool NeedsGradient(Value x) const { return IsOld(x) && activity_.IsActive(x.id()); }

  // Whether the caller or a host node can reach its memory.
  bool IsExposed(Value x) const { return IsOld(x) && is_exposed_[x.id()]; }

  // `x`, or a copy if it is exposed. A recognised layer may save a tensor that its spelled-out form
  // did not, and changing that tensor in place must stay legal.
  Value SafeToSave(Value x) const;

 private:
  bool IsOld(Value x) const { return x && x.id() < std::ssize(data_free_); }

  Activity activity_;
  std::vector<bool> data_free_;
  std::vector<bool> is_exposed_;
};

}  // namespace ortt
