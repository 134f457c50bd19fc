// Operators that read, write or find elements by index.
#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/formulas.h"

namespace ortt {
namespace {

using G = const Backward&;

Attributes::Entry AxisOf(const Call& c) { return {"axis", c.attributes.Int("axis", 0)}; }

Dims GatheredShape(const Call& c) {
  CheckIndexType(c[1]);
  const Dims shape = c[0].shape();
  const int64_t axis = NormalizeAxis(c.attributes.Int("axis", 0), c[0].rank());
  return Join(Join(SubDims(shape, 0, axis), c[1].shape()), SubDims(shape, axis + 1));
}

Dims ElementsShape(const Call& c) {
  CheckIndexType(c[1]);
  const Dims data = c[0].shape();
  Dims indices = c[1].shape();
  const size_t axis = NormalizeAxis(c.attributes.Int("axis", 0), c[0].rank());
  ORTT_CHECK(indices.size() == data.size(), "the indices must have the rank of the data");
  for (size_t other = 0; other < data.size(); ++other) {
    ORTT_CHECK(other == axis || indices[other] <= data[other],
               "the indices are larger than the data on axis {}", other);
  }
  return indices;
}

// Kernels take int64 indices only.
Values WidenIndices(const Call& c) {
  if (c[1].dtype() == DType::kInt64) return {};
  Values inputs = c.inputs;
  inputs[1] = Cast(c[1], DType::kInt64);
  return {Op(c.op, inputs, c.attributes)};
}

// A pair of operators that read and write the same elements: each is the other's gradient.
struct IndexPair {
  const char* read;
  const char* write;
  Dims (*shape)(const Call&);
  Attributes::Entry adding;  // The attribute that makes a write add.
};

void DefinePair(Registry& registry, const IndexPair& pair) {
  registry.Add({
      .name = pair.read,
      .shapes = [pair](const Call& c) { return Shapes{pair.shape(c)}; },
      .simplify = WidenIndices,
      .gradient =
          [pair](G g) {
            return Values{Op(pair.write, {Zeros(g.dy, g.x), g[1], g.dy}, {AxisOf(g), pair.adding})};
          },
  });
  registry.Add({
      .name = pair.write,
      .shapes =
          [pair](const Call& c) {
            CheckSameType({c[0], c[2]});
            CheckShape("updates", c[2], pair.shape(c));
            return SameShape(c);
          },
      .simplify = WidenIndices,
      .gradient = [pair](G g) -> Values {
        const std::string reduction = g.attributes.Get<std::string>("reduction", "none");
        if (reduction != "none" && reduction != "add") {
          Fail<ErrorKind::kUnsupported>("the reduction '{}' has no gradient", reduction);
        }
        const bool adds = reduction == "add" || g.attributes.Int("accumulate", 0) != 0;
        return {adds ? g.dy : Op(pair.write, {g.dy, g[1], Zeros(g.dy, g[2])}, {AxisOf(g)}),
                {},
                Op(pair.read, {g.dy, g[1]}, {AxisOf(g)})};
      },
  });
}

OpDef TopK(const char* name) {
  return {
      .name = name,
      .since = 10,
      .type = [](const Call& c, int output) { return output == 0 ? c[0].dtype() : DType::kInt64; },
      .shapes = [](const Call& c) -> Shapes {
        Dims shape = c[0].shape();
        int64_t& size = shape[NormalizeAxis(c.attributes.Int("axis", -1), c[0].rank())];
        const Dims k = c[1] ? c[1].integers() : Dims{size};
        ORTT_CHECK(k.size() == 1 && k[0] >= 0 && k[0] <= size, "k is {}, but the axis has size {}",
                   ToString(k), size);
        size = k[0];
        return {shape, shape};
      },
      .size_inputs = {1},
      .gradient = [](G g) -> Values {
        return {Op("ScatterElements", {Zeros(g.dy, g.x), g.outputs.at(1), g.dy},
                   {{"axis", g.attributes.Int("axis", -1)}})};
      },
  };
}

}  // namespace

void DefineIndexing(Registry& registry) {
  DefinePair(registry, {"Gather", "ortt::IndexPut", GatheredShape, {"accumulate", 1}});
  DefinePair(registry, {"GatherElements", "ScatterElements", ElementsShape, {"reduction", "add"}});
  registry.Add(TopK("TopK"));
  registry.Add(TopK("ortt::UnstableTopK"));
  registry.Add({.name = "NonZero", .type = AlwaysType(DType::kInt64), .dynamic = true});
}

}  // namespace ortt
