// The recurrences of GRU and LSTM. All that is not sequential stays outside them, as one product
// over all steps.
#include <algorithm>
#include <tuple>

#include "training_ops/definitions/composite.h"
#include "training_ops/definitions/definitions.h"

namespace ortt {
namespace {

using G = const Backward&;

struct Scan {
  // `sequence` is any tensor that starts with the axes [steps, batch].
  Scan(const Call& c, Value sequence, Value weights, int64_t gate_count) {
    CheckSameType(c.inputs);
    ORTT_CHECK(sequence.rank() == 3 && weights.rank() == 2, "the inputs have the wrong ranks");
    const int64_t steps = sequence.shape()[0];
    const int64_t batch = sequence.shape()[1];
    const int64_t width = weights.shape()[1];
    CheckShape("the weights", weights, {gate_count * width, width});
    state = {batch, width};
    states = {steps + 1, batch, width};
    projected = {steps, batch, gate_count * width};
    gates = {steps, batch, 4 * width};
  }

  Dims state, states, projected, gates;
};

Scan CheckForward(const Call& c, int64_t gate_count) {
  Scan scan(c, c[0], c[1], gate_count);
  CheckShape("the projected input", c[0], scan.projected);
  CheckShape("the initial state", c[2], scan.state);
  return scan;
}

Scan CheckBackward(const Call& c, int64_t gate_count) {
  Scan scan(c, c[2], c[0], gate_count);
  CheckShape("the gates", c[2], scan.gates);
  for (const size_t index : {1, 3, 4}) {
    if (c[index]) CheckShape("the states", c[index], scan.states);
  }
  ORTT_CHECK(c[1] && (c[3] || gate_count == 4), "a required input is missing");
  return scan;
}

// The recurrent product was states[:-1] * weights^T.
Value WeightGradient(G g, Value d_recurrent) {
  const Value shape = Op("Gather", {ShapeOf(g[1]), g.builder->Integers({1, 0})});
  return Transpose(Op("ortt::MatMulGradB", {d_recurrent, Slice(g.y, 0, 0, -1), shape}), {1, 0});
}

// The scans unrolled. They serve for higher derivatives, which pass through the saved gates.
Values Pieces(Value x, int count) { return Ops(count, "Split", {x}, {{"axis", -1}}); }

// `shape` and `like` say what the result is if there are no steps.
Value Sequence(const Values& steps, const Dims& shape, Value like) {
  return steps.empty() ? Filled(like, shape, 0) : Stacked(steps);
}

Value Reversed(Values steps, const Dims& shape, Value like) {
  std::ranges::reverse(steps);
  return Sequence(steps, shape, like);
}

Values UnrolledGru(const Call& c) {
  Values states = {c[2]};
  Values gates;
  for (const Value& projected : Unstacked(c[0])) {
    const Values x = Pieces(projected, 3);
    const Values h = Pieces(MatMul(states.back(), Transpose(c[1], {1, 0})) + c[3], 3);
    const Value reset = Sigmoid(x[0] + h[0]);
    const Value update = Sigmoid(x[1] + h[1]);
    const Value fresh = Tanh(x[2] + reset * h[2]);
    states.push_back(fresh + update * (states.back() - fresh));
    gates.push_back(Concat({reset, update, fresh, h[2]}, -1));
  }
  return {Stacked(states), Sequence(gates, CheckForward(c, 3).gates, c[0])};
}

Values UnrolledGruGrad(const Call& c) {
  const Values states = Unstacked(c[1]);
  const Values gates = Unstacked(c[2]);
  const Values d_states = Unstacked(c[3]);
  Value d = d_states.back();
  Values d_projected, d_recurrent;
  for (size_t t = gates.size(); t-- > 0;) {
    const Values gate = Pieces(gates[t], 4);
    const auto& [reset, update, fresh, share] = std::tie(gate[0], gate[1], gate[2], gate[3]);
    const Value d_fresh = d * (1 - update) * (1 - fresh * fresh);
    const Value d_update = d * (states[t] - fresh) * update * (1 - update);
    const Value d_reset = d_fresh * share * reset * (1 - reset);
    d_projected.push_back(Concat({d_reset, d_update, d_fresh}, -1));
    d_recurrent.push_back(Concat({d_reset, d_update, d_fresh * reset}, -1));
    d = d * update + MatMul(d_recurrent.back(), c[0]) + d_states[t];
  }
  const Dims shape = CheckBackward(c, 3).projected;
  return {Reversed(d_projected, shape, d), d, Reversed(d_recurrent, shape, d)};
}

Values UnrolledLstm(const Call& c) {
  Values states = {c[2]};
  Values cells = {c[3]};
  Values gates;
  for (const Value& projected : Unstacked(c[0])) {
    Values gate = Pieces(projected + MatMul(states.back(), Transpose(c[1], {1, 0})), 4);
    gate = {Sigmoid(gate[0]), Sigmoid(gate[1]), Tanh(gate[2]), Sigmoid(gate[3])};
    cells.push_back(gate[1] * cells.back() + gate[0] * gate[2]);
    states.push_back(gate[3] * Tanh(cells.back()));
    gates.push_back(Concat(gate, -1));
  }
  return {Stacked(states), Stacked(cells), Sequence(gates, CheckForward(c, 4).gates, c[0])};
}

Values UnrolledLstmGrad(const Call& c) {
  const Values cells = Unstacked(c[1]);
  const Values gates = Unstacked(c[2]);
  const Values d_states = Unstacked(c[3] ? c[3] : Zeros(c[1], c[1]));
  const Values d_cells = Unstacked(c[4] ? c[4] : Zeros(c[1], c[1]));
  Value d = d_states.back();
  Value d_cell = d_cells.back();
  Values d_gates;
  for (size_t t = gates.size(); t-- > 0;) {
    const Values gate = Pieces(gates[t], 4);
    const auto& [input, forget, fresh, output] = std::tie(gate[0], gate[1], gate[2], gate[3]);
    const Value shown = Tanh(cells[t + 1]);
    d_cell = d_cell + d * output * (1 - shown * shown);
    d_gates.push_back(
        Concat({d_cell * fresh * input * (1 - input), d_cell * cells[t] * forget * (1 - forget),
                d_cell * input * (1 - fresh * fresh), d * shown * output * (1 - output)},
               -1));
    d = MatMul(d_gates.back(), c[0]) + d_states[t];
    d_cell = d_cell * forget + d_cells[t];
  }
  return {Reversed(d_gates, CheckBackward(c, 4).projected, d), d, d_cell};
}

// Adds the gradients that flow from the saved gates to those from the states, which `fused` gives.
GradientRule WithGates(size_t gates, Values (*fused)(G)) {
  return [=](G g) {
    ORTT_CHECK(g.gradients.size() > gates, "it needs all its outputs");
    Backward of_gates = g;
    std::fill_n(of_gates.gradients.begin(), gates, Value());
    Values gradients = ThroughLowering(of_gates);
    if (!g.dy && !g.gradients[gates - 1]) return gradients;
    const Values of_states = fused(g);
    for (size_t i = 0; i < of_states.size(); ++i) {
      gradients[i] = gradients[i] ? Accumulate({gradients[i], of_states[i]}) : of_states[i];
    }
    return gradients;
  };
}

Values GruGradient(G g) {
  const Values d = Ops(3, "ortt::GruScanGrad", {g[1], g.y, g.outputs[1], g.dy});
  return {d[0], WeightGradient(g, d[2]), d[1], SumToShape(d[2], ShapeOf(g[3]))};
}

Values LstmGradient(G g) {
  const Values d =
      Ops(3, "ortt::LstmScanGrad", {g[1], g.outputs[1], g.outputs[2], g.dy, g.gradients[1]});
  return {d[0], WeightGradient(g, d[0]), d[1], d[2]};
}

}  // namespace

void DefineRecurrent(Registry& registry) {
  registry.Add({
      .name = "ortt::GruScan",
      .shapes = [](const Call& c) -> Shapes {
        const Scan scan = CheckForward(c, 3);
        CheckShape("the bias", c[3], {scan.projected[2]});
        return {scan.states, scan.gates};
      },
      .lower = UnrolledGru,
      .gradient = WithGates(1, GruGradient),
  });
  registry.Add({
      .name = "ortt::GruScanGrad",
      .shapes = [](const Call& c) -> Shapes {
        const Scan scan = CheckBackward(c, 3);
        return {scan.projected, scan.state, scan.projected};
      },
      .lower = UnrolledGruGrad,
      .gradient = ThroughLowering,
  });
  registry.Add({
      .name = "ortt::LstmScan",
      .shapes = [](const Call& c) -> Shapes {
        const Scan scan = CheckForward(c, 4);
        CheckShape("the initial cell", c[3], scan.state);
        return {scan.states, scan.states, scan.gates};
      },
      .lower = UnrolledLstm,
      .gradient = WithGates(2, LstmGradient),
  });
  registry.Add({
      .name = "ortt::LstmScanGrad",
      .shapes = [](const Call& c) -> Shapes {
        const Scan scan = CheckBackward(c, 4);
        return {scan.projected, scan.state, scan.state};
      },
      .lower = UnrolledLstmGrad,
      .gradient = ThroughLowering,
      .optional_gradients_from = 3,
  });
}

}  // namespace ortt
