// The element-wise operators that only the planning passes emit.
#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/formulas.h"
#include "training_ops/passes/fuse_chains.h"
#include "training_ops/passes/fuse_elementwise.h"

namespace ortt {

void DefineFused(Registry& registry) {
  registry.Add({.name = kFusedElementwise, .type = TypeOfBodyOutput, .elementwise = true});
  registry.Add({.name = kJoinPieces});
  // Each merges two element-wise operations: see passes/merge_steps.cc.
  for (const char* steps : {"MulAdd", "MulMul", "SubMul", "AddMul", "AddAdd", "MaxMin",
                            "KeepIfLess", "DropIfLessOrEqual"}) {
    registry.Add(Elementwise(Format("internal::{}", steps), 3));
  }
}

}  // namespace ortt
