#include "training_ops/simd/adam.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "training_ops/simd/adam.cc"
#include <hwy/foreach_target.h>

#include "training_ops/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortt::cpu::HWY_NAMESPACE {

HWY_FLATTEN void AdamLoop(AdamFactors f, AdamArrays x, int64_t begin, int64_t end) {
  using F = Vec<float>;
  const auto times = [](F value, float factor) HWY_ATTR { return hn::Mul(value, Splat(factor)); };
  ForEachVector<float>(end - begin, [=](auto at) HWY_ATTR {
    const F weight = at.Load(x.weight + begin);
    const F g = hn::Add(times(at.Load(x.gradient + begin), f.scale), times(weight, f.penalty));
    const F mean = hn::Add(times(at.Load(x.mean + begin), f.keep1), times(g, f.take1));
    const F square =
        hn::Add(times(at.Load(x.square + begin), f.keep2), times(hn::Mul(g, g), f.take2));
    const F change = times(hn::Div(mean, hn::Add(hn::Sqrt(square), Splat(f.floor))), f.size);
    at.Store(times(hn::Sub(times(weight, f.shrink_before), change), f.shrink_after),
             x.new_weight + begin);
    at.Store(mean, x.new_mean + begin);
    at.Store(square, x.new_square + begin);
  });
}

}  // namespace ortt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortt::cpu {

HWY_EXPORT(AdamLoop);

void UpdateAdam(const AdamFactors& factors, const AdamArrays& arrays, int64_t begin, int64_t end) {
  HWY_DYNAMIC_DISPATCH(AdamLoop)(factors, arrays, begin, end);
}

}  // namespace ortt::cpu
#endif
