#include "training_ops/simd/cells.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "training_ops/simd/cells.cc"
#include <hwy/foreach_target.h>

#include "training_ops/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortt::cpu::HWY_NAMESPACE {
namespace {

// The derivatives of the sigmoid and of tanh, from their results.
template <typename V>
HWY_INLINE V SigmoidSlope(V y) {
  return hn::NegMulAdd(y, y, y);
}

template <typename V>
HWY_INLINE V TanhSlope(V y) {
  return hn::NegMulAdd(y, y, Like(y, 1));
}

template <typename T>
HWY_FLATTEN void Gru(int64_t width, const T* projected, const T* recurrent, const T* bias,
                     const T* state, T* next_state, T* gates) {
  ForEachVector<T>(width, [=](auto at) HWY_ATTR {
    const auto from_state = [=](int gate) HWY_ATTR {
      return hn::Add(at.Load(recurrent + gate * width), at.Load(bias + gate * width));
    };
    const Vec<T> reset = Sigmoid(hn::Add(at.Load(projected), from_state(0)));
    const Vec<T> update = Sigmoid(hn::Add(at.Load(projected + width), from_state(1)));
    const Vec<T> share = from_state(2);
    const Vec<T> fresh = Tanh(hn::MulAdd(reset, share, at.Load(projected + 2 * width)));
    at.Store(hn::MulAdd(update, hn::Sub(at.Load(state), fresh), fresh), next_state);
    at.Store(reset, gates);
    at.Store(update, gates + width);
    at.Store(fresh, gates + 2 * width);
    at.Store(share, gates + 3 * width);
  });
}

template <typename T>
void GruGradient(int64_t width, const T* gates, const T* state, T* carry, T* d_projected,
                 T* d_recurrent) {
  ForEachVector<T>(width, [=](auto at) HWY_ATTR {
    const Vec<T> reset = at.Load(gates);
    const Vec<T> update = at.Load(gates + width);
    const Vec<T> fresh = at.Load(gates + 2 * width);
    const Vec<T> d = at.Load(carry);
    const Vec<T> d_fresh = hn::Mul(hn::NegMulAdd(d, update, d), TanhSlope(fresh));
    const Vec<T> d_update =
        hn::Mul(hn::Mul(d, hn::Sub(at.Load(state), fresh)), SigmoidSlope(update));
    const Vec<T> d_reset =
        hn::Mul(hn::Mul(d_fresh, at.Load(gates + 3 * width)), SigmoidSlope(reset));
    for (T* target : {d_projected, d_recurrent}) {
      at.Store(d_reset, target);
      at.Store(d_update, target + width);
    }
    at.Store(d_fresh, d_projected + 2 * width);
    at.Store(hn::Mul(d_fresh, reset), d_recurrent + 2 * width);
    at.Store(hn::Mul(d, update), carry);
  });
}

template <typename T>
HWY_FLATTEN void Lstm(int64_t width, const T* projected, const T* cell, T* gates, T* next_state,
                      T* next_cell) {
  ForEachVector<T>(width, [=](auto at) HWY_ATTR {
    const auto gate = [=](int index) HWY_ATTR {
      const Vec<T> sum =
          hn::Add(at.Load(projected + index * width), at.Load(gates + index * width));
      const Vec<T> value = index == 2 ? Tanh(sum) : Sigmoid(sum);
      at.Store(value, gates + index * width);
      return value;
    };
    const Vec<T> memory = hn::MulAdd(gate(1), at.Load(cell), hn::Mul(gate(0), gate(2)));
    at.Store(memory, next_cell);
    at.Store(hn::Mul(gate(3), Tanh(memory)), next_state);
  });
}

template <typename T>
HWY_FLATTEN void LstmGradient(int64_t width, const T* gates, const T* cell, const T* next_cell,
                              const T* d_state, T* carry, T* d_gates) {
  ForEachVector<T>(width, [=](auto at) HWY_ATTR {
    const Vec<T> input = at.Load(gates);
    const Vec<T> forget = at.Load(gates + width);
    const Vec<T> fresh = at.Load(gates + 2 * width);
    const Vec<T> output = at.Load(gates + 3 * width);
    const Vec<T> shown = Tanh(at.Load(next_cell));
    const Vec<T> d = at.Load(d_state);
    const Vec<T> d_cell = hn::MulAdd(hn::Mul(d, output), TanhSlope(shown), at.Load(carry));
    at.Store(hn::Mul(hn::Mul(d_cell, fresh), SigmoidSlope(input)), d_gates);
    at.Store(hn::Mul(hn::Mul(d_cell, at.Load(cell)), SigmoidSlope(forget)), d_gates + width);
    at.Store(hn::Mul(hn::Mul(d_cell, input), TanhSlope(fresh)), d_gates + 2 * width);
    at.Store(hn::Mul(hn::Mul(d, shown), SigmoidSlope(output)), d_gates + 3 * width);
    at.Store(hn::Mul(d_cell, forget), carry);
  });
}

}  // namespace

template <typename T>
CellLoops<T> MakeCellLoops() {
  return {Gru<T>, GruGradient<T>, Lstm<T>, LstmGradient<T>};
}

}  // namespace ortt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortt::cpu {

template <typename T>
CellLoops<T> CellLoops<T>::Find() {
  HWY_EXPORT_T(Table, MakeCellLoops<T>);
  return HWY_DYNAMIC_DISPATCH_T(Table)();
}

template struct CellLoops<float>;
template struct CellLoops<double>;

}  // namespace ortt::cpu
#endif
