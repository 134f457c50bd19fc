// The builder of a specialised graph: it gives shapes, lowers, folds and merges as it goes.
#pragma once

#include <map>

#include "core/runtime/planner.h"

namespace ortt {

class Specializer final : public Builder {
 public:
  Specializer(Graph& graph, const Target& target)
      : Builder(target.registry, graph), target_(target) {}

  // Whether the results of the next calls are sizes, and so must become constants.
  void set_must_fold(bool must_fold) { must_fold_ = must_fold; }

  // Equal small constants are one value, so that the nodes which read them can merge.
  Value Constant(Tensor tensor) override;
  Values Emit(const Call& call) override;

 private:
  const Device& DeviceFor(const OpDef& def) const;
  bool NeedsWidening(const OpDef& def, const Call& call) const;
  Values InFloat32(const OpDef& def, const Call& call);
  Values Append(Call call, const std::vector<Dims>& shapes);
  Values Empties(const OpDef& def, const Call& call, const std::vector<Dims>& shapes);
  Value FoldView(const OpDef& def, const Call& call, const Dims& shape);
  void FoldLastNode();

  const Target& target_;
  bool must_fold_ = false;
  std::map<std::tuple<DType, Dims, std::string>, Value> constants_;
  std::map<std::pair<std::string, ValueIds>, std::vector<std::pair<Attributes, Values>>> emitted_;
};

}  // namespace ortt
