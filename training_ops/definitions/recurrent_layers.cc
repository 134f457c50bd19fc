// RNN, GRU and LSTM. Their common forms run as fused scans, and the others are unrolled.
#include <map>

#include "training_ops/definitions/composite.h"
#include "training_ops/definitions/definitions.h"

namespace ortt {
namespace {

enum Input { kX, kW, kR, kBias, kLengths, kState, kCell, kPeepholes };

using Activation = std::function<Value(Value)>;

// Each activation takes the next alpha and the next beta, if it has any use for them.
std::vector<Activation> Activations(const Call& c, const std::vector<std::string>& names) {
  struct Usage {
    std::optional<float> alpha, beta;
  };
  const std::map<std::string, Usage> known = {{"Relu", {}},           {"Tanh", {}},
                                              {"Sigmoid", {}},        {"Softsign", {}},
                                              {"Softplus", {}},       {"Elu", {1}},
                                              {"LeakyRelu", {0.01F}}, {"ThresholdedRelu", {1}},
                                              {"Affine", {1, 0}},     {"HardSigmoid", {0.2F, 0.5F}},
                                              {"ScaledTanh", {1, 1}}};
  std::map<std::string, size_t> used;
  std::vector<Activation> activations;
  for (const std::string& name : names) {
    ORTT_CHECK(known.contains(name), "there is no activation '{}'", name);
    Attributes attributes;
    const auto take = [&](const std::string& which, std::optional<float> fallback) {
      if (!fallback) return;
      const auto given = c.attributes.Get("activation_" + which, std::vector<float>());
      const size_t next = used[which]++;
      attributes.Set(which, next < given.size() ? given[next] : *fallback);
    };
    take("alpha", known.at(name).alpha);
    take("beta", known.at(name).beta);
    activations.emplace_back([=](Value x) {
      const auto number = [&](const char* which) { return attributes.Get<float>(which); };
      if (name == "Affine") return x * number("alpha") + number("beta");
      if (name == "ScaledTanh") return Tanh(x * number("beta")) * number("alpha");
      return Op(name, {x}, attributes);
    });
  }
  return activations;
}

// One direction of a layer, with time first and running forwards.
class Direction {
 public:
  Direction(const Call& c, const Values& inputs, std::span<const Activation> activations)
      : call_(c), in_(inputs), f_(activations), width_(inputs[kR].shape()[1]) {
    const int64_t rows = inputs[kR].shape()[0];
    projected_ = MatMul(in_[kX], Transpose(in_[kW], {1, 0})) + Slice(in_[kBias], 0, 0, rows);
    bias_ = Slice(in_[kBias], 0, rows, 2 * rows);
  }

  // Each state before the first step and after every one: [steps + 1, batch, width].
  Values Scan(bool may_fuse) const {
    const Attributes& a = call_.attributes;
    may_fuse &= !a.Has("clip") && !a.Flag("input_forget") && !in_[kPeepholes];
    if (may_fuse && call_.op == "LSTM") {
      const Dims order = {0, 2, 3, 1};
      return Ops(3, "ortt::LstmScan",
                 {Reordered(projected_ + bias_, -1, order), Reordered(in_[kR], 0, order),
                  in_[kState], in_[kCell]});
    }
    if (may_fuse && call_.op == "GRU" && a.Flag("linear_before_reset")) {
      const Dims order = {1, 0, 2};
      return Ops(2, "ortt::GruScan",
                 {Reordered(projected_, -1, order), Reordered(in_[kR], 0, order), in_[kState],
                  Reordered(bias_, 0, order)});
    }
    Values states = {in_[kState]};
    Values cells = {in_[kCell]};
    for (const Value& x : Unstacked(projected_)) {
      if (call_.op == "LSTM") {
        LstmStep(x, states, cells);
      } else {
        states.push_back(call_.op == "GRU" ? GruStep(x, states.back())
                                           : f_[0](Clipped(x + Recurrent(states.back(), 0))));
      }
    }
    return {Stacked(states), Stacked(cells)};
  }

 private:
  Value Gate(Value x, int64_t gate, int64_t axis = -1) const {
    return Slice(x, axis, gate * width_, (gate + 1) * width_);
  }

  Value Reordered(Value x, int64_t axis, const Dims& order) const {
    Values gates;
    for (const int64_t gate : order) gates.push_back(Gate(x, gate, axis));
    return Concat(gates, axis);
  }

  Value Recurrent(Value state, int64_t gate) const {
    return MatMul(state, Transpose(Gate(in_[kR], gate, 0), {1, 0})) + Gate(bias_, gate);
  }

  Value Clipped(Value x) const {
    if (!call_.attributes.Has("clip")) return x;
    const double bound = call_.attributes.Get<float>("clip");
    return Op("Clip", {x, ScalarLike(x, -bound), ScalarLike(x, bound)});
  }

  Value GruStep(Value x, Value state) const {
    const Value update = f_[0](Clipped(Gate(x, 0) + Recurrent(state, 0)));
    const Value reset = f_[0](Clipped(Gate(x, 1) + Recurrent(state, 1)));
    const Value share = call_.attributes.Flag("linear_before_reset") ? reset * Recurrent(state, 2)
                                                                     : Recurrent(reset * state, 2);
    return (1 - update) * f_[1](Clipped(Gate(x, 2) + share)) + update * state;
  }

  void LstmStep(Value x, Values& states, Values& cells) const {
    const auto sum = [&](int64_t gate, Value cell) {
      const Value plain = Gate(x, gate) + Recurrent(states.back(), gate);
      return Clipped(cell && in_[kPeepholes] ? plain + cell * Gate(in_[kPeepholes], gate) : plain);
    };
    const Value input = f_[0](sum(0, cells.back()));
    const Value forget =
        call_.attributes.Flag("input_forget") ? 1 - input : f_[0](sum(2, cells.back()));
    cells.push_back(forget * cells.back() + input * f_[1](sum(3, {})));
    states.push_back(f_[0](sum(1, cells.back())) * f_[2](cells.back()));
  }

  const Call& call_;
  const Values& in_;
  std::span<const Activation> f_;
  int64_t width_;
  Value projected_, bias_;
};

// Checks the inputs, fills in those that default to zeros, and puts time and direction first.
Values Prepared(const Call& c, int64_t directions) {
  Values in = c.inputs;
  in.resize(kPeepholes + 1);
  ORTT_CHECK(c[kX].rank() == 3 && c[kR].rank() == 3, "X and R must have three axes");
  for (const int index : {kX, kState, kCell}) {
    if (in[index] && c.attributes.Flag("layout")) in[index] = Transpose(in[index], {1, 0, 2});
  }
  const Dims x = in[kX].shape();
  const int64_t width = c.attributes.Int("hidden_size", c[kR].shape()[2]);
  const int64_t rows = Product(Dims{width, c.op == "LSTM" ? 4 : c.op == "GRU" ? 3 : 1});
  const auto expect = [&](int index, const char* role, const Dims& shape) {
    if (!in[index]) in[index] = Filled(c[kX], shape, 0);
    CheckShape(role, in[index], shape);
  };
  expect(kW, "W", {directions, rows, x[2]});
  expect(kR, "R", {directions, rows, width});
  expect(kBias, "B", {directions, 2 * rows});
  expect(kState, "initial_h", {directions, x[1], width});
  expect(kCell, "initial_c", {directions, x[1], width});
  if (in[kPeepholes]) expect(kPeepholes, "P", {directions, 3 * width});
  if (in[kLengths]) expect(kLengths, "sequence_lens", {x[1]});
  return in;
}

// The recurrence also runs over a short sequence's padding, and those states are discarded.
Values Layer(const Call& c) {
  const std::string way = Choice(c, "direction", {"forward", "reverse", "bidirectional"});
  const int64_t directions = way == "bidirectional" ? 2 : 1;
  const Values in = Prepared(c, directions);

  std::vector<std::string> usual;
  for (int64_t i = 0; i < directions; ++i) {
    if (c.op != "RNN") usual.emplace_back("Sigmoid");
    usual.insert(usual.end(), c.op == "LSTM" ? 2 : 1, "Tanh");
  }
  const std::vector<std::string> names = c.attributes.Get("activations", usual);
  ORTT_CHECK(names.size() >= usual.size(), "it needs {} activations", usual.size());
  const std::vector<Activation> activations = Activations(c, names);

  const int64_t steps = in[kX].shape()[0];
  Value lengths, is_real;
  if (in[kLengths]) {
    lengths = Cast(in[kLengths], DType::kInt64);
    Require((lengths >= 0) & (lengths <= steps), "a sequence's length is out of range");
    is_real = Unsqueeze(Unsqueeze(Positions(*c.builder, steps), {1}) < lengths, {2});
  }
  const auto masked = [&](Value x) { return lengths ? Where(is_real, x, 0) : x; };
  const auto last = [&](Value all) {
    if (!lengths) return Slice(all, 0, steps, steps + 1);
    const Value at = Expand(Unsqueeze(lengths, {0, 2}), ShapeOf(Slice(all, 0, 0, 1)));
    return Where(at > 0, Op("GatherElements", {all, at}), 0);  // Zeros if empty, as in onnxruntime.
  };

  std::vector<Values> parts(c.op == "LSTM" ? 3 : 2);
  for (int64_t index = 0; index < directions; ++index) {
    const auto ordered = [&](Value x) {
      if (way == "forward" || index + 1 < directions) return x;
      return lengths ? Op("ReverseSequence", {x, lengths}) : Flip(x, 0);
    };
    Values own(in.size());
    own[kX] = ordered(masked(in[kX]));
    for (const int input : {kW, kR, kBias, kState, kCell, kPeepholes}) {
      if (in[input]) own[input] = Gather(in[input], c.builder->Integer(index), 0);
    }
    const auto functions = std::span(activations).subspan(index * usual.size() / directions);
    const Values scanned = Direction(c, own, functions).Scan(/*may_fuse=*/names == usual);
    parts[0].push_back(Unsqueeze(ordered(masked(Slice(scanned[0], 0, 1, steps + 1))), {1}));
    for (size_t i = 1; i < parts.size(); ++i) parts[i].push_back(last(scanned[i - 1]));
  }
  Values results;
  for (const Values& halves : parts) {
    const Value whole = Concat(halves, -3);
    results.push_back(c.attributes.Flag("layout") ? MoveAxis(whole, -2, 0) : whole);
  }
  return results;
}

}  // namespace

void DefineRecurrentLayers(Registry& registry) {
  for (const char* name : {"RNN", "GRU", "LSTM"}) {
    registry.Add(Composite(name, Layer));
    registry.Edit(name).since = 7;
  }
}

}  // namespace ortt
