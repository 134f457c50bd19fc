#include "training_ops/definitions/definitions.h"

#include "training_ops/definitions/formulas.h"

namespace ortt {

Registry MakeRegistry() {
  Registry registry({
      .identity = "Identity",
      .shape = "Shape",
      .cast = Cast,
      .zeros = Zeros,
      .accumulate = Accumulate,
      .unbroadcast = [](Value dy, Value x) { return SumToShape(dy, ShapeOf(x)); },
  });
  for (const auto define :
       {DefineActivations,     DefineArranging,    DefineAttention,       DefineComposites,
        DefineControlFlow,     DefineConvolution,  DefineEinsum,          DefineElementwise,
        DefineFused,           DefineGenerators,   DefineHostCalls,       DefineIndexing,
        DefineLosses,          DefineMovement,     DefineNormalization,   DefineOptimizers,
        DefinePackedWeights,   DefinePooling,      DefineProducts,        DefineQuantization,
        DefineRandom,          DefineRecognized,   DefineProjectedLoss,   DefineRecurrent,
        DefineRecurrentLayers, DefineReductions,   DefineSampling,        DefineSignal,
        DefineTorchAttention,  DefineTransformers, DefineMicrosoftDomain, DefineOlderVersions,
        DefineInputRoles}) {
    define(registry);
  }
  return registry;
}

}  // namespace ortt
