// Rewrites the older versions of operators in terms of the newest.
#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/formulas.h"

namespace ortt {
namespace {

using Lift = std::function<Values(const Call&, int opset)>;

Values Again(const Call& c, Values inputs, Attributes attributes) {
  attributes.Erase("consumed_inputs");
  return c.builder->Emit({c.builder, c.op, std::move(inputs), attributes, c.output_count});
}

Values Unchanged(const Call& c, int) { return Again(c, c.inputs, c.attributes); }

// Lists of integers that were attributes, and are now the inputs after the first.
Lift ListsToInputs(const std::vector<const char*>& names) {
  return [names](const Call& c, int) {
    Values inputs = c.inputs;
    Attributes attributes = c.attributes;
    for (const char* name : names) {
      if (attributes.Has(name)) inputs.push_back(c.builder->Integers(attributes.Get<Dims>(name)));
      attributes.Erase(name);
    }
    return Again(c, inputs, attributes);
  };
}

// In old opsets, `axis` named the first operand's axis at which the second operand's axes start.
Values AlignedOperand(const Call& c, int) {
  Attributes attributes = c.attributes;
  Value second = c[1];
  if (attributes.Flag("broadcast") && attributes.Has("axis")) {
    const Value trailing = Count(ShapeOf(c[0])) - Count(ShapeOf(second)) -
                           c.builder->Integer(attributes.Int("axis", 0));
    second = Reshape(second, Concat({ShapeOf(second), Ones(trailing)}, 0));
  }
  attributes.Erase("broadcast");
  attributes.Erase("axis");
  return Again(c, {c[0], second}, attributes);
}

// The old versions flattened all the axes from `axis` on into one.
Values OverFlattenedAxes(const Call& c, int) {
  const int64_t axis = c.attributes.Int("axis", 1);
  if (axis == -1) return Unchanged(c, 0);
  const Value rows = Op("Flatten", {c[0]}, {{"axis", axis}});
  return {Reshape(Op(c.op, {rows}, {{"axis", 1}}), ShapeOf(c[0]))};
}

Values LiftClip(const Call& c, int) {
  const auto bound = [&](const char* name) {
    return c.attributes.Has(name) ? ScalarLike(c[0], c.attributes.Get<float>(name)) : Value();
  };
  return {Op("Clip", {c[0], bound("min"), bound("max")})};
}

Values LiftPad(const Call& c, int opset) {
  if (opset < 2) return {};
  return {Op("Pad",
             {c[0], c.builder->Integers(c.attributes.Get<Dims>("pads")),
              ScalarLike(c[0], c.attributes.Get("value", 0.F))},
             {{"mode", c.attributes.Text("mode", "constant")}})};
}

Values LiftTopK(const Call& c, int) {
  return Again(c, {c[0], c.builder->Integers({c.attributes.Get<int64_t>("k")})},
               {{"axis", c.attributes.Int("axis", -1)}});
}

// From opset 7 to 11 a model could not ask for training. Until 10 the mask had the input's type.
Values LiftDropout(const Call& c, int opset) {
  if (opset < 7 && !c.attributes.Flag("is_test")) return {};
  Values results = Ops(2, "Dropout", {c[0]});
  if (opset < 10) results[1] = Cast(results[1], c[0].dtype());
  return results;
}

// More outputs than one meant training. The last two were never specified.
Values LiftBatchNormalization(const Call& c, int opset) {
  const bool trains = c.output_count > 1 || c.attributes.Flag("training_mode");
  if (!c.attributes.Flag("spatial", true)) return {};
  if (opset < 7 && trains == c.attributes.Flag("is_test")) return {};
  Values results = Ops(trains ? 3 : 1, c.op, c.inputs, c.attributes.With("training_mode", trains));
  while (std::ssize(results) < c.output_count) {
    results.push_back(Op("BatchNormalization's saved statistics", {c[0]}));
  }
  return results;
}

// The scale and the bias had an element for each group, not for each channel.
Values LiftGroupNormalization(const Call& c, int) {
  const Value groups = c.builder->Integers({c.attributes.Get<int64_t>("num_groups")});
  const Value shape = Concat({groups, SizeAlong(c[0], 1) / groups}, 0);
  const auto repeated = [&](Value v) { return Flat(Expand(Unsqueeze(v, {1}), shape)); };
  return Again(c, {c[0], repeated(c[1]), repeated(c[2])}, c.attributes);
}

// Both Resize and Upsample put the first pixel of the result on the first of the input.
Values LiftResize(const Call& c, int opset) {
  if (opset < 7) return {};
  Value scales = c[1];
  if (c.attributes.Has("scales")) {
    const auto& given = c.attributes.Get<std::vector<float>>("scales");
    scales = Numbers(*c.builder, DType::kFloat32, {given.begin(), given.end()});
  }
  const std::string mode = c.attributes.Text("mode", "nearest");
  const auto resize = [&](Value x, Value by, const char* rounding) {
    return Op("Resize", {x, {}, by},
              {{"mode", mode},
               {"coordinate_transformation_mode", "asymmetric"},
               {"nearest_mode", rounding}});
  };
  if (mode != "nearest" || c.op == "Upsample") return {resize(c[0], scales, "floor")};
  // The old "nearest" mode rounded up on an axis that shrinks, and down on one that grows.
  return {resize(resize(c[0], Min(scales, 1), "ceil"), Max(scales, 1), "floor")};
}

Values LiftGridSample(const Call& c, int) {
  const std::string mode = c.attributes.Text("mode", "bilinear");
  return Again(c, c.inputs, c.attributes.With("mode", mode.substr(mode.starts_with("bi") ? 2 : 0)));
}

Values LiftDft(const Call& c, int) {
  Attributes attributes = c.attributes;
  attributes.Erase("axis");
  return Again(c, {c[0], c[1], c.builder->Integer(c.attributes.Int("axis", 1))}, attributes);
}

// The attributes' defaults have changed.
Lift WithDefaults(const Attributes& defaults) {
  return [defaults](const Call& c, int) {
    Attributes attributes = c.attributes;
    for (const auto& [name, value] : defaults.entries()) {
      if (!attributes.Has(name)) attributes.Set(name, value);
    }
    return Again(c, c.inputs, attributes);
  };
}

}  // namespace

void DefineOlderVersions(Registry& registry) {
  const auto before = [&](int opset, std::initializer_list<const char*> ops, const Lift& lift) {
    for (const char* op : ops) {
      registry.Edit(op).since = opset;
      registry.Edit(op).lift = lift;
    }
  };
  before(5, {"Reshape"}, ListsToInputs({"shape"}));
  before(6, {"Abs", "Ceil", "Elu", "Exp", "Floor", "HardSigmoid", "LeakyRelu", "Log"}, Unchanged);
  before(6, {"Max", "Min", "Neg", "Not", "Reciprocal", "Relu", "Sigmoid", "Sqrt", "Tanh"},
         Unchanged);
  before(6, {"Selu"}, WithDefaults({{"alpha", 1.6732F}, {"gamma", 1.0507F}}));
  before(6, {"Tile"}, nullptr);
  before(7, {"Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater"},
         AlignedOperand);
  before(7, {"Gemm"}, Unchanged);
  before(10, {"Slice"}, ListsToInputs({"starts", "ends", "axes"}));
  before(10, {"TopK"}, LiftTopK);
  before(11, {"Clip"}, LiftClip);
  before(11, {"Pad"}, LiftPad);
  before(12, {"Dropout"}, LiftDropout);
  before(13, {"ReduceSum", "Squeeze", "Unsqueeze"}, ListsToInputs({"axes"}));
  before(13, {"Split"}, ListsToInputs({"split"}));
  before(13, {"Softmax", "LogSoftmax", "Hardmax"}, OverFlattenedAxes);
  before(14, {"BatchNormalization"}, LiftBatchNormalization);
  before(18,
         {"ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean",
          "ReduceMin", "ReduceProd", "ReduceSumSquare"},
         ListsToInputs({"axes"}));
  before(21, {"GroupNormalization"}, LiftGroupNormalization);

  // ONNX has deprecated these operators.
  registry.Add({.name = "Upsample", .since = INT32_MAX, .lift = LiftResize});
  registry.Add({.name = "Scatter", .since = INT32_MAX, .lift = [](const Call& c, int) {
                  return Values{Op("ScatterElements", c.inputs, c.attributes)};
                }});
  before(11, {"Resize"}, LiftResize);
  before(16, {"RoiAlign"}, WithDefaults({{"coordinate_transformation_mode", "output_half_pixel"}}));
  before(20, {"GridSample"}, LiftGridSample);
  before(20, {"DFT"}, LiftDft);
  before(29, {"HammingWindow"}, WithDefaults({{"alpha", 25.F / 46}, {"beta", 21.F / 46}}));
}

}  // namespace ortt
