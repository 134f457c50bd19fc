// The recurrences of GRU and LSTM. All that is not sequential stays outside them, as one product
// over all steps.
#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/formulas.h"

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

}  // namespace

void DefineRecurrent(Registry& registry) {
  registry.Add({
      .name = "ortt::GruScan",
      .shapes = [](const Call& c) -> Shapes {
        const Scan scan = CheckForward(c, 3);
        CheckShape("the bias", c[3], {scan.projected[2]});
        return {scan.states, scan.gates};
      },
      .gradient = [](G g) -> Values {
        const Values d = Ops(3, "ortt::GruScanGrad", {g[1], g.y, g.outputs.at(1), g.dy});
        return {d[0], WeightGradient(g, d[2]), d[1], Op("ortt::SumToShape", {d[2], ShapeOf(g[3])})};
      },
      .passes = Leading(4),
  });
  registry.Add({
      .name = "ortt::GruScanGrad",
      .shapes = [](const Call& c) -> Shapes {
        const Scan scan = CheckBackward(c, 3);
        return {scan.projected, scan.state, scan.projected};
      },
  });
  registry.Add({
      .name = "ortt::LstmScan",
      .shapes = [](const Call& c) -> Shapes {
        const Scan scan = CheckForward(c, 4);
        CheckShape("the initial cell", c[3], scan.state);
        return {scan.states, scan.states, scan.gates};
      },
      .gradient = [](G g) -> Values {
        const Values d = Ops(3, "ortt::LstmScanGrad",
                             {g[1], g.outputs.at(1), g.outputs.at(2), g.dy, g.gradients[1]});
        return {d[0], WeightGradient(g, d[0]), d[1], d[2]};
      },
      .passes = Leading(4, 2),
  });
  registry.Add({
      .name = "ortt::LstmScanGrad",
      .shapes = [](const Call& c) -> Shapes {
        const Scan scan = CheckBackward(c, 4);
        return {scan.projected, scan.state, scan.state};
      },
      .optional_gradients_from = 3,
  });
}

}  // namespace ortt
