// The element-wise operators that only planning writes.
#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/formulas.h"
#include "training_ops/passes/fuse_elementwise.h"

namespace ortt {

void DefineFused(Registry& registry) {
  registry.Add({.name = kFusedElementwise, .type = TypeOfBodyOutput, .elementwise = true});
  // Two steps in one, as passes/merge_steps.cc describes them.
  for (const char* steps : {"MulAdd", "MulMul", "SubMul", "AddMul", "AddAdd", "MaxMin",
                            "KeepIfLess", "DropIfLessOrEqual"}) {
    registry.Add(Elementwise(Format("internal::{}", steps), 3));
  }
}

}  // namespace ortt
