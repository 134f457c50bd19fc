// The gates of GRU and LSTM, for one row of a batch at one step.
#pragma once

#include <cstdint>

namespace ortt::cpu {

// Each array has `width` elements for each gate that it covers.
template <typename T>
struct CellLoops {
  static CellLoops Find();

  // `gates` receives reset, update, new, and the recurrent share of new.
  void (*gru)(int64_t width, const T* projected, const T* recurrent, const T* bias, const T* state,
              T* next_state, T* gates);

  // `carry` holds the gradient of the next state, and is left with that of `state`, less what
  // passes through the recurrent product.
  void (*gru_gradient)(int64_t width, const T* gates, const T* state, T* carry, T* d_projected,
                       T* d_recurrent);

  // `gates` holds the recurrent product, and receives input, forget, cell and output.
  void (*lstm)(int64_t width, const T* projected, const T* cell, T* gates, T* next_state,
               T* next_cell);

  // `carry` holds the gradient of the next cell, and is left with that of `cell`.
  void (*lstm_gradient)(int64_t width, const T* gates, const T* cell, const T* next_cell,
                        const T* d_state, T* carry, T* d_gates);
};

}  // namespace ortt::cpu
