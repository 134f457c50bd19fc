// AdamW for float32. For other types, the operator is lowered to element-wise arithmetic.
#include <cmath>

#include "training_ops/cpu/kernels.h"
#include "training_ops/simd/adam.h"

namespace ortt::cpu {
namespace {

enum Input {
  kWeight,
  kGradient,
  kScale,
  kRate,
  kDecay,
  kMean,
  kSquare,
  kBeta1,
  kBeta2,
  kEpsilon,
  kStep
};

bool TakesAdamW(const Call& call) {
  for (const Input input : {kWeight, kGradient, kMean, kSquare}) {
    if (call[input].dtype() != DType::kFloat32) return false;
  }
  for (const Input input : {kScale, kRate, kDecay, kBeta1, kBeta2, kEpsilon, kStep}) {
    if (call[input].dtype() != DType::kFloat64 || !call[input].shape().empty()) return false;
  }
  return true;
}

AdamFactors FactorsOf(const KernelArgs& args, const std::string& when) {
  const auto scalar = [&](Input input) { return *args.in<double>(input); };
  const auto narrow = [](double value) { return static_cast<float>(value); };
  const double beta1 = scalar(kBeta1), beta2 = scalar(kBeta2);
  const double root = std::sqrt(1 - std::pow(beta2, scalar(kStep)));
  const double shrink = 1 - scalar(kRate) * scalar(kDecay);
  return {.scale = narrow(scalar(kScale)),
          .penalty = narrow(when == "gradient" ? scalar(kDecay) : 0),
          .keep1 = narrow(beta1),
          .take1 = narrow(1 - beta1),
          .keep2 = narrow(beta2),
          .take2 = narrow(1 - beta2),
          .floor = narrow(scalar(kEpsilon) * (when == "after" ? 1 : root)),
          .size = narrow(scalar(kRate) * root / (1 - std::pow(beta1, scalar(kStep)))),
          .shrink_before = narrow(when == "before" ? shrink : 1),
          .shrink_after = narrow(when == "after" ? shrink : 1)};
}

Kernel PrepareAdamW(KernelContext& context) {
  const Dims order = context.input(kWeight).Order();
  const int64_t count = context.RequireOrder(kGradient, order).count();
  int output = 0;
  for (const Input input : {kWeight, kMean, kSquare}) {
    context.RequireOrder(input, order);
    context.ChooseOrder(output, order);
    context.AllowInPlace(output++, input);
  }
  return [workers = Workers(context.threads(), count, 8),
          when = context.call().attributes.Text("decay", "before")](const KernelArgs& args) {
    const AdamFactors factors = FactorsOf(args, when);
    const AdamArrays arrays = {args.in<float>(kWeight), args.in<float>(kGradient),
                               args.in<float>(kMean),   args.in<float>(kSquare),
                               args.out<float>(0),      args.out<float>(1),
                               args.out<float>(2)};
    workers.Split(
        [&](int, int64_t begin, int64_t end) { UpdateAdam(factors, arrays, begin, end); });
  };
}

}  // namespace

void AddOptimizerKernels(KernelTable& table) { table["ortt::AdamW"] = {PrepareAdamW, TakesAdamW}; }

}  // namespace ortt::cpu
