// The gates of GRU and LSTM, for one row of a batch at one step.
#pragma once

#include <cstdint>

namespace ortt::cpu {

// Each array has `width` elements for each gate that it covers.
template <typename T>
struct CellLoops {
  static CellLoops Find();

  // `gates` receives the reset, update and new gates, and then the new gate's recurrent term.
  void (*gru)(int64_t width, const T* projected, const T* recurrent, const T* bias, const T* state,
              T* next_state, T* gates);

  // On entry, `carry` holds the gradient of the next state. On return it holds the gradient of
  // `state`, without the part that flows through the recurrent product.
  void (*gru_gradient)(int64_t width, const T* gates, const T* state, T* carry, T* d_projected,
                       T* d_recurrent);

  // On entry, `gates` holds the recurrent product. On return it holds the input, forget, cell and
  // output gates.
  void (*lstm)(int64_t width, const T* projected, const T* cell, T* gates, T* next_state,
               T* next_cell);

  // On entry, `carry` holds the gradient of the next cell state, and on return that of `cell`.
  void (*lstm_gradient)(int64_t width, const T* gates, const T* cell, const T* next_cell,
                        const T* d_state, T* carry, T* d_gates);
};

}  // namespace ortt::cpu
