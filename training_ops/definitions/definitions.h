// The operator families. Each file defines its operators' shape rules, decompositions and
// gradients.
#pragma once

#include "core/graph/registry.h"

namespace ortt {

void DefineActivations(Registry& registry);
void DefineArranging(Registry& registry);
void DefineAttention(Registry& registry);
void DefineComposites(Registry& registry);
void DefineControlFlow(Registry& registry);
void DefineConvolution(Registry& registry);
void DefineEinsum(Registry& registry);
void DefineElementwise(Registry& registry);
void DefineFused(Registry& registry);
void DefineGenerators(Registry& registry);
void DefineHostCalls(Registry& registry);
void DefineIndexing(Registry& registry);
void DefineLosses(Registry& registry);
void DefineMicrosoftDomain(Registry& registry);
void DefineMovement(Registry& registry);
void DefineNormalization(Registry& registry);
void DefineOptimizers(Registry& registry);
void DefinePackedWeights(Registry& registry);
void DefinePooling(Registry& registry);
void DefineProducts(Registry& registry);
void DefineQuantization(Registry& registry);
void DefineRandom(Registry& registry);
void DefineProjectedLoss(Registry& registry);
void DefineRecognized(Registry& registry);
void DefineRecurrent(Registry& registry);
void DefineRecurrentLayers(Registry& registry);
void DefineReductions(Registry& registry);
void DefineSampling(Registry& registry);
void DefineSignal(Registry& registry);
void DefineTorchAttention(Registry& registry);
void DefineTransformers(Registry& registry);

// These add to the definitions above, so they come last.
void DefineInputRoles(Registry& registry);
void DefineOlderVersions(Registry& registry);

// A registry with all of the above.
Registry MakeRegistry();

}  // namespace ortt
