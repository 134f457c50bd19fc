// The recurrences of GRU and LSTM. Each worker takes some rows of the batch through every step, so
// the workers never wait for each other.
#include <algorithm>

#include "training_ops/cpu/kernels.h"
#include "training_ops/simd/cells.h"
#include "training_ops/simd/gemm.h"
#include "training_ops/simd/rows.h"

namespace ortt::cpu {
namespace {

template <typename T>
struct Scan {
  // Requires row-major inputs, except for the weights, which the forward kernel reads transposed.
  Scan(KernelContext& context, int sequence, int weights, const Dims& weight_order)
      : steps(context.input(sequence).shape[0]),
        batch(context.input(sequence).shape[1]),
        width(context.input(weights).shape[1]),
        all_gates(context.input(weights).shape[0]),
        workers(context.threads(), batch, steps, width, all_gates) {
    for (int index = 0; index < std::ssize(context.call().inputs); ++index) {
      if (index == weights) {
        context.RequireOrder(index, weight_order);
      } else if (context.call()[index]) {
        context.RequireRowMajor(index);
      }
    }
  }

  // A row of a [steps, batch, size] tensor.
  template <typename Element>
  Element* At(Element* data, int64_t step, int64_t row, int64_t size) const {
    return data + (step * batch + row) * size;
  }

  void CopyRows(const T* from, int64_t begin, int64_t end, T* to) const {
    std::copy(from + begin * width, from + end * width, to + begin * width);
  }

  // carry[begin:end] += gradient[step, begin:end], unless `gradient` is null.
  void AddRows(const T* gradient, int64_t step, int64_t begin, int64_t end, T* carry) const {
    if (gradient)
      add(carry + begin * width, At(gradient, step, begin, width), (end - begin) * width);
  }

  void ZeroRows(int64_t begin, int64_t end, T* carry) const {
    std::fill(carry + begin * width, carry + end * width, 0);
  }

  int64_t steps, batch, width, all_gates;
  Workers workers;
  CellLoops<T> cells = CellLoops<T>::Find();
  decltype(GemmLoops<T>::multiply) multiply = GemmLoops<T>::Find().multiply;
  decltype(RowLoops<T>::add) add = RowLoops<T>::Find().add;
};

template <typename T>
Kernel Gru(KernelContext& context) {
  const Scan<T> s(context, 0, 1, {1, 0});
  const ScratchArray<T> scratch(context, s.batch * s.all_gates);
  return [=](const KernelArgs& args) {
    T* states = args.out<T>(0);
    const Strided<T> recurrent = {scratch(args), s.all_gates};
    s.workers.Split([&](int, int64_t begin, int64_t end) {
      s.CopyRows(args.in<T>(2), begin, end, states);
      for (int64_t step = 0; step < s.steps; ++step) {
        s.multiply({end - begin, s.all_gates, s.width},
                   {s.At(states, step, begin, s.width), s.width}, {args.in<T>(1), s.all_gates},
                   recurrent.From(begin), false);
        for (int64_t row = begin; row < end; ++row) {
          s.cells.gru(s.width, s.At(args.in<T>(0), step, row, s.all_gates), recurrent.Row(row),
                      args.in<T>(3), s.At(states, step, row, s.width),
                      s.At(states, step + 1, row, s.width),
                      s.At(args.out<T>(1), step, row, 4 * s.width));
        }
      }
    });
  };
}

template <typename T>
Kernel GruGrad(KernelContext& context) {
  return [s = Scan<T>(context, 2, 0, {0, 1})](const KernelArgs& args) {
    const Strided<T> carry = {args.out<T>(1), s.width};
    s.workers.Split([&](int, int64_t begin, int64_t end) {
      s.ZeroRows(begin, end, carry.data);
      for (int64_t step = s.steps; step-- > 0;) {
        s.AddRows(args.in<T>(3), step + 1, begin, end, carry.data);
        for (int64_t row = begin; row < end; ++row) {
          s.cells.gru_gradient(s.width, s.At(args.in<T>(2), step, row, 4 * s.width),
                               s.At(args.in<T>(1), step, row, s.width), carry.Row(row),
                               s.At(args.out<T>(0), step, row, s.all_gates),
                               s.At(args.out<T>(2), step, row, s.all_gates));
        }
        s.multiply({end - begin, s.width, s.all_gates},
                   {s.At(args.out<T>(2), step, begin, s.all_gates), s.all_gates},
                   {args.in<T>(0), s.width}, carry.From(begin), true);
      }
      s.AddRows(args.in<T>(3), 0, begin, end, carry.data);
    });
  };
}

template <typename T>
Kernel Lstm(KernelContext& context) {
  return [s = Scan<T>(context, 0, 1, {1, 0})](const KernelArgs& args) {
    T* states = args.out<T>(0);
    T* cells = args.out<T>(1);
    s.workers.Split([&](int, int64_t begin, int64_t end) {
      s.CopyRows(args.in<T>(2), begin, end, states);
      s.CopyRows(args.in<T>(3), begin, end, cells);
      for (int64_t step = 0; step < s.steps; ++step) {
        const Strided<T> gates = {s.At(args.out<T>(2), step, 0, s.all_gates), s.all_gates};
        s.multiply({end - begin, s.all_gates, s.width},
                   {s.At(states, step, begin, s.width), s.width}, {args.in<T>(1), s.all_gates},
                   gates.From(begin), false);
        for (int64_t row = begin; row < end; ++row) {
          s.cells.lstm(s.width, s.At(args.in<T>(0), step, row, s.all_gates),
                       s.At(cells, step, row, s.width), gates.Row(row),
                       s.At(states, step + 1, row, s.width), s.At(cells, step + 1, row, s.width));
        }
      }
    });
  };
}

template <typename T>
Kernel LstmGrad(KernelContext& context) {
  const bool has_d_cells = !!context.call()[4];
  return [=, s = Scan<T>(context, 2, 0, {0, 1})](const KernelArgs& args) {
    const Strided<T> d_state = {args.out<T>(1), s.width};
    const Strided<T> d_cell = {args.out<T>(2), s.width};
    s.workers.Split([&](int, int64_t begin, int64_t end) {
      const auto add_given = [&](int64_t step) {
        s.AddRows(args.in<T>(3), step, begin, end, d_state.data);
        s.AddRows(has_d_cells ? args.in<T>(4) : nullptr, step, begin, end, d_cell.data);
      };
      s.ZeroRows(begin, end, d_state.data);
      s.ZeroRows(begin, end, d_cell.data);
      for (int64_t step = s.steps; step-- > 0;) {
        add_given(step + 1);
        const Strided<T> d_gates = {s.At(args.out<T>(0), step, 0, s.all_gates), s.all_gates};
        for (int64_t row = begin; row < end; ++row) {
          s.cells.lstm_gradient(s.width, s.At(args.in<T>(2), step, row, s.all_gates),
                                s.At(args.in<T>(1), step, row, s.width),
                                s.At(args.in<T>(1), step + 1, row, s.width), d_state.Row(row),
                                d_cell.Row(row), d_gates.Row(row));
        }
        s.multiply({end - begin, s.width, s.all_gates}, d_gates.From(begin),
                   {args.in<T>(0), s.width}, d_state.From(begin), false);
      }
      add_given(0);
    });
  };
}

}  // namespace

void AddRecurrentKernels(KernelTable& table) {
  table["ortt::GruScan"] = ForFloats([]<typename T>(T, KernelContext& c) { return Gru<T>(c); });
  table["ortt::GruScanGrad"] =
      ForFloats([]<typename T>(T, KernelContext& c) { return GruGrad<T>(c); });
  table["ortt::LstmScan"] = ForFloats([]<typename T>(T, KernelContext& c) { return Lstm<T>(c); });
  table["ortt::LstmScanGrad"] =
      ForFloats([]<typename T>(T, KernelContext& c) { return LstmGrad<T>(c); });
}

}  // namespace ortt::cpu
