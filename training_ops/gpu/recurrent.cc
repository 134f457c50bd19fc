// The recurrences of GRU and LSTM, in both directions. Each step multiplies the rows that the step
// before wrote by a matrix, and then runs a cell on each element of the state.
#include "training_ops/gpu/kernels.h"

namespace ortt::gpu {
namespace {

// Up to these sizes, one launch runs all the steps, with a work-group for each sequence. Each group
// reads the whole matrix on every step, so beyond them BLAS is worth two launches for each step.
constexpr int64_t kWidestInOneLaunch = 256, kMostWorkInOneLaunch = int64_t{1} << 25;

// There is one step more than the sequence has, and the first has no product.
struct Recurrence {
  int64_t steps, batch, width;
  Operand matrix;  // It is [depth, blocks * width], row-major.
  int64_t depth, blocks;
  Operand rows;  // Those of step 1 start at `first_row`, and later ones `advance` further each.
  int64_t first_row, advance;
  // Runs for the element `j` of the sequence `b`, which is at `at` in a state. It can use `step`,
  // and the array `product` with an entry for each block.
  std::string cell;
};

Kernel Run(KernelContext& context, Launch launch, const Recurrence& x) {
  const DType dtype = x.matrix.layout.dtype;
  const int64_t columns = x.blocks * x.width;
  launch.Type("T", dtype).Size("steps", x.steps).Size("batch", x.batch).Size("width", x.width);
  launch.Define("BLOCKS", std::to_string(x.blocks)).Define("SIGMOID(x)", "(1 / (1 + exp(-(x))))");
  const std::string cell = "const I at = b * width + j, state = batch * width;\n" + x.cell;
  if (x.width <= kWidestInOneLaunch && x.batch * x.depth * columns <= kMostWorkInOneLaunch) {
    context.NameMethod("one launch");
    launch.Pointer("matrix", x.matrix).Pointer("rows", x.rows).Size("depth", x.depth);
    launch.Size("first_row", x.first_row).Size("advance", x.advance);
    return InOwnLaunch(launch.ForGroups({x.batch, kLanes}, Format(R"(
      const I b = GROUP;
      for (I step = 0; step <= steps; ++step) {{
        for (I j = LANE; j < width; j += LANES) {{
          T product[BLOCKS] = {{0}};
          const I row = first_row + (step - 1) * advance + b * depth;
          for (I d = 0; step > 0 && d < depth; ++d) {{
            FOR_VECTOR(BLOCKS) product[e] = fma(rows[row + d], matrix[(d * BLOCKS + e) * width + j], product[e]);
          }}
          {}
        }}
        GLOBAL_BARRIER;
      }})",
                                                                  cell)));
  }
  const Operand products = Operand::Scratch(context, dtype, x.batch * columns);
  launch.Pointer("products", products);
  std::vector<Kernel> kernels;
  for (int64_t step = 0; step <= x.steps; ++step) {
    if (step > 0) {
      kernels.push_back(
          Multiply(launch.cache().driver(),
                   {dtype, 1, x.batch, columns, x.depth, {x.depth}, {columns}, {columns}},
                   x.rows.Shifted(x.first_row + (step - 1) * x.advance), x.matrix, products));
    }
    kernels.push_back(Launch(launch).Size("step", step).ForEach(x.batch * x.width, R"(
      const I b = i / width, j = i - b * width;
      T product[BLOCKS];
      FOR_VECTOR(BLOCKS) product[e] = step == 0 ? 0 : products[(b * BLOCKS + e) * width + j];
    )" + cell));
  }
  return InSequence(std::move(kernels));
}

// Names the call's inputs and outputs for the cell. An input that is left out gets no name.
Launch Named(KernelContext& context, KernelCache& cache, const char* title,
             const std::vector<std::string>& inputs, const std::vector<std::string>& outputs) {
  Launch launch(cache, title);
  for (int index = 0; index < std::ssize(inputs); ++index) {
    if (!inputs[index].empty() && context.call()[index])
      launch.Pointer(inputs[index], Operand::RowMajor(context, index));
  }
  for (int index = 0; index < std::ssize(outputs); ++index)
    launch.Pointer(outputs[index], Operand::Output(context, index));
  return launch;
}

// The states times the transposed weights.
Recurrence Forwards(KernelContext& context, int64_t gates, const char* cell) {
  const Dims states = context.output(0).shape;
  context.RequireOrder(1, {1, 0});
  return {states[0] - 1,
          states[1],
          states[2],
          Operand::Input(context, 1),
          states[2],
          gates,
          Operand::Output(context, 0),
          0,
          states[1] * states[2],
          cell};
}

// The gradients of the recurrent products, which are the output `rows`, times the weights.
Recurrence Backwards(KernelContext& context, int rows, const char* cell) {
  const Dims shape = context.output(rows).shape;
  const int64_t one_step = shape[1] * shape[2];
  return {shape[0],  shape[1], context.input(0).shape[1],      Operand::RowMajor(context, 0),
          shape[2],  1,        Operand::Output(context, rows), (shape[0] - 1) * one_step,
          -one_step, cell};
}

Kernel GruScan(KernelContext& context, KernelCache& cache) {
  return Run(context, Named(context, cache, "Gru", {"x", "", "h0", "bias"}, {"states", "gates"}),
             Forwards(context, 3, R"(
    if (step == 0) {
      states[at] = h0[at];
    } else {
      const I line = (step - 1) * batch + b, in = line * 3 * width + j, out = line * 4 * width + j;
      const T reset = SIGMOID(x[in] + (product[0] + bias[j]));
      const T update = SIGMOID(x[in + width] + (product[1] + bias[width + j]));
      const T share = product[2] + bias[2 * width + j];
      const T fresh = tanh(x[in + 2 * width] + reset * share);
      states[step * state + at] = fresh + update * (states[(step - 1) * state + at] - fresh);
      gates[out] = reset, gates[out + width] = update;
      gates[out + 2 * width] = fresh, gates[out + 3 * width] = share;
    })"));
}

// Between steps, d_h0 holds the part of the gradient that bypasses the gates.
Kernel GruScanGrad(KernelContext& context, KernelCache& cache) {
  return Run(
      context,
      Named(context, cache, "GruGrad", {"", "states", "gates", "d_states"}, {"dx", "d_h0", "dh"}),
      Backwards(context, 2, R"(
    const I t = steps - 1 - step;
    const T d = (step == 0 ? 0 : d_h0[at] + product[0]) + d_states[(t + 1) * state + at];
    if (t < 0) {
      d_h0[at] = d;
    } else {
      const I line = t * batch + b, in = line * 4 * width + j, out = line * 3 * width + j;
      const T reset = gates[in], update = gates[in + width];
      const T fresh = gates[in + 2 * width], share = gates[in + 3 * width];
      const T d_fresh = d * (1 - update) * (1 - fresh * fresh);
      dx[out] = dh[out] = d_fresh * share * reset * (1 - reset);
      dx[out + width] = dh[out + width] = d * (states[t * state + at] - fresh) * update * (1 - update);
      dx[out + 2 * width] = d_fresh;
      dh[out + 2 * width] = d_fresh * reset;
      d_h0[at] = d * update;
    })"));
}

Kernel LstmScan(KernelContext& context, KernelCache& cache) {
  return Run(context,
             Named(context, cache, "Lstm", {"x", "", "h0", "c0"}, {"states", "cells", "gates"}),
             Forwards(context, 4, R"(
    if (step == 0) {
      states[at] = h0[at], cells[at] = c0[at];
    } else {
      const I line = ((step - 1) * batch + b) * 4 * width + j;
      FOR_VECTOR(4) {
        const T sum = x[line + e * width] + product[e];
        gates[line + e * width] = product[e] = e == 2 ? tanh(sum) : SIGMOID(sum);
      }
      const T cell = product[1] * cells[(step - 1) * state + at] + product[0] * product[2];
      cells[step * state + at] = cell;
      states[step * state + at] = product[3] * tanh(cell);
    })"));
}

// Between steps, d_c0 holds the cell's gradient.
Kernel LstmScanGrad(KernelContext& context, KernelCache& cache) {
  Launch launch = Named(context, cache, "LstmGrad", {"", "cells", "gates", "d_states", "d_cells"},
                        {"dx", "d_h0", "d_c0"});
  launch.Define("D_STATE(index)", context.call()[3] ? "d_states[index]" : "0")
      .Define("D_CELL(index)", context.call()[4] ? "d_cells[index]" : "0");
  return Run(context, launch, Backwards(context, 0, R"(
    const I t = steps - 1 - step, after = (t + 1) * state + at;
    const T d = product[0] + D_STATE(after);
    T d_cell = (step == 0 ? 0 : d_c0[at]) + D_CELL(after);
    if (t < 0) {
      d_h0[at] = d, d_c0[at] = d_cell;
    } else {
      const I line = (t * batch + b) * 4 * width + j;
      const T input = gates[line], forget = gates[line + width];
      const T fresh = gates[line + 2 * width], output = gates[line + 3 * width];
      const T shown = tanh(cells[after]);
      d_cell += d * output * (1 - shown * shown);
      dx[line] = d_cell * fresh * input * (1 - input);
      dx[line + width] = d_cell * cells[after - state] * forget * (1 - forget);
      dx[line + 2 * width] = d_cell * input * (1 - fresh * fresh);
      dx[line + 3 * width] = d * shown * output * (1 - output);
      d_c0[at] = d_cell * forget;
    })"));
}

bool TakesScan(const Call& call, const Capabilities&) {
  return IsFloat(call[0].dtype()) && std::ranges::all_of(call.inputs, [](Value input) {
           return !input || (Product(input.shape()) > 0 && input.shape().back() <= INT32_MAX);
         });
}

}  // namespace

void AddRecurrentKernels(KernelTable& table) {
  table["ortt::GruScan"] = {GruScan, TakesScan};
  table["ortt::GruScanGrad"] = {GruScanGrad, TakesScan};
  table["ortt::LstmScan"] = {LstmScan, TakesScan};
  table["ortt::LstmScanGrad"] = {LstmScanGrad, TakesScan};
}

}  // namespace ortt::gpu
