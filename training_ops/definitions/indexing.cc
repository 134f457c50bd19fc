// Operators that read, write or find elements by index.
#include "training_ops/definitions/composite.h"
#include "training_ops/definitions/definitions.h"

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

std::string ReductionOf(const Call& c) {
  return Choice(c, "reduction", {"none", "add", "mul", "max", "min", "mean"});
}

// A ScatterElements combines groups: each is one element of the data and the updates that index it.
class Groups {
 public:
  explicit Groups(const Call& scatter) : scatter_(scatter) {}

  Value Combine(const char* reduction, Value data, Value updates) const {
    return Op("ScatterElements", {data, scatter_[1], updates},
              {AxisOf(scatter_), {"reduction", reduction}});
  }
  Value Count(Value in_data, Value in_updates) const {
    const DType dtype = scatter_[0].dtype();
    return Combine("add", Cast(in_data, dtype), Cast(in_updates, dtype));
  }
  // For each update, the element of `x` at the position that the update is written to.
  Value Read(Value x) const { return Op("GatherElements", {x, scatter_[1]}, {AxisOf(scatter_)}); }

 private:
  const Call& scatter_;
};

// Equal extrema share the gradient evenly.
Values ScatterExtremumGradient(G g) {
  const Groups groups(g);
  const auto hits = [](Value x, Value y) { return Equal(x, y) | Unary("IsNaN", x); };
  const Value data_wins = hits(g.x, g.y);
  const Value update_wins = hits(g[2], groups.Read(g.y));
  const Value share = g.dy / groups.Count(data_wins, update_wins);
  return {Where(data_wins, share, 0), {}, Where(update_wins, groups.Read(share), 0)};
}

// Each factor's derivative is the product of the others, found by division unless the factor is 0.
// If exactly one other factor is 0, it stays in the formula so that the second derivative is right.
Values ScatterProductGradient(G g) {
  const Groups groups(g);
  const auto nonzero = [](Value x) { return Where(Equal(x, 0), 1, x); };
  const auto zero = [](Value x) { return Where(Equal(x, 0), x, 0); };
  const auto slope = [&](Value x, Value product, Value zeros, Value sum_of_zeros) {
    const Value others = zeros - Cast(Equal(x, 0), x.dtype());
    return product / nonzero(x) *
           Where(Equal(others, 0), 1, Where(Equal(others, 1), sum_of_zeros - zero(x), 0));
  };
  const Value product = g.dy * groups.Combine("mul", nonzero(g.x), nonzero(g[2]));
  const Value zeros = groups.Count(Equal(g.x, 0), Equal(g[2], 0));
  const Value sum = groups.Combine("add", zero(g.x), zero(g[2]));
  return {slope(g.x, product, zeros, sum),
          {},
          slope(g[2], groups.Read(product), groups.Read(zeros), groups.Read(sum))};
}

// Integers round down. Their quotients and remainders are added apart, so that nothing overflows.
Values ScatterMean(const Call& c) {
  if (ReductionOf(c) != "mean") return {};
  const Groups groups(c);
  const DType wide = IsFloat(c[0].dtype())            ? DType::kFloat64
                     : c[0].dtype() == DType::kUInt64 ? DType::kUInt64
                                                      : DType::kInt64;
  const Value data = Cast(c[0], wide);
  const Value updates = Cast(c[2], wide);
  const auto ones = [](Value x) { return Expand(ScalarLike(x, 1), ShapeOf(x)); };
  const Value count = groups.Combine("add", ones(data), ones(updates));
  const Value own_count = groups.Read(count);
  Value mean = groups.Combine("add", data / count, updates / own_count);
  if (!IsFloat(wide)) {
    const auto rest = [](Value x, Value n) { return x - x / n * n; };
    const Value left = groups.Combine("add", rest(data, count), rest(updates, own_count));
    mean = mean + (left - Binary("Mod", left, count)) / count;
  }
  return {Cast(mean, c[0].dtype())};
}

// Moves the axis to the front, so that ScatterND writes whole rows.
Values PortableIndexPut(const Call& c) {
  const int64_t axis = c.attributes.Int("axis", 0);
  const Value outer = ProductOf(Slice(ShapeOf(c[0]), 0, 0, axis));
  const Value inner = ProductOf(Slice(Slice(ShapeOf(c[0]), 0, axis, INT64_MAX), 0, 1, INT64_MAX));
  const auto rows = [&](Value x, Value count) {
    return Transpose(Reshape(x, Concat({outer, count, inner}, 0)), {1, 0, 2});
  };
  const Value indices = Unsqueeze(Flat(Cast(c[1], DType::kInt64)), {1});
  const Value written = Op(
      "ScatterND", {rows(c[0], SizeAlong(c[0], axis)), indices, rows(c[2], SizeAlong(indices, 0))},
      {{"reduction", c.attributes.Flag("accumulate") ? "add" : "none"}});
  return {Reshape(Transpose(written, {1, 0, 2}), ShapeOf(c[0]))};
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
            Attributes attributes = {AxisOf(g), pair.adding};
            if (g.op == "Gather") attributes.Set("is_checked", 1);
            return Values{Op(pair.write, {Zeros(g.dy, g.x), g[1], g.dy}, attributes)};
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
        const std::string reduction = ReductionOf(g);
        if (reduction == "mul") return ScatterProductGradient(g);
        if (reduction == "max" || reduction == "min") return ScatterExtremumGradient(g);
        const bool adds = reduction == "add" || g.attributes.Flag("accumulate");
        return {adds ? g.dy : Op(pair.write, {g.dy, g[1], Zeros(g.dy, g[2])}, {AxisOf(g)}),
                {},
                Op(pair.read, {g.dy, g[1]}, {AxisOf(g)})};
      },
  });
}

OpDef TopK(const char* name) {
  return {
      .name = name,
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

// The data of GatherND or ScatterND with the indexed axes as one, and the indices into that axis.
struct Rows {
  Rows(const Call& c, int64_t batch_rank) {
    CheckIndexType(c[1]);
    const Dims shape = c[0].shape();
    const Dims tuples = c[1].shape();
    ORTT_CHECK(batch_rank >= 0 && batch_rank < std::ssize(tuples) &&
                   tuples.back() <= std::ssize(shape) - batch_rank,
               "indices of shape {} do not fit data of shape {}", ToString(tuples),
               ToString(shape));
    const Dims batch = SubDims(shape, 0, batch_rank);
    ORTT_CHECK(batch == SubDims(tuples, 0, batch_rank), "the batch axes differ");
    const int64_t indexed = batch_rank + tuples.back();
    data = Reshape(c[0], Join(Dims{Product(SubDims(shape, 0, indexed))}, SubDims(shape, indexed)));
    indices = Reshape(Positions(*c.builder, Product(batch)),
                      Join(batch, Dims(tuples.size() - 1 - batch_rank, 1)));
    indices = Expand(indices, c.builder->Integers(SubDims(tuples, 0, -1)));
    for (int64_t axis = batch_rank; axis < indexed; ++axis) {
      // Looking an index up checks its range, and counts a negative one from the end.
      const Value given = Gather(c[1], c.builder->Integer(axis - batch_rank), -1);
      indices = indices * shape[axis] + Gather(Positions(*c.builder, shape[axis]), given, 0);
    }
  }

  Value data, indices;
};

Values GatherNd(const Call& c) {
  const Rows rows(c, c.attributes.Int("batch_dims", 0));
  return {Gather(rows.data, rows.indices, 0)};
}

Values ScatterNd(const Call& c) {
  const Rows rows(c, 0);
  const std::string reduction = ReductionOf(c);
  if (reduction == "none" || reduction == "add") {
    return {Reshape(
        Op("ortt::IndexPut", {rows.data, rows.indices, c[2]}, {{"accumulate", reduction == "add"}}),
        c[0].shape())};
  }
  const Dims row = SubDims(rows.data.shape(), 1);
  CheckShape("updates", c[2], Join(rows.indices.shape(), row));
  const Value updates = Reshape(c[2], Join(Dims{Product(rows.indices.shape())}, row));
  const Value indices = Expand(Along(0, rows.indices, updates), ShapeOf(updates));
  return {
      Reshape(Op("ScatterElements", {rows.data, indices, updates}, c.attributes), c[0].shape())};
}

Values ScatterNdGradient(G g) {
  const std::string reduction = ReductionOf(g);
  if (reduction != "none" && reduction != "add") return ThroughLowering(g);
  return {reduction == "add" ? g.dy : Op(g.op, {g.dy, g[1], Zeros(g.dy, g[2])}),
          {},
          Op("GatherND", {g.dy, g[1]})};
}

Values TensorScatter(const Call& c) {
  const int64_t axis = c.attributes.Int("axis", -2);
  Value places = Along(axis, Positions(SizeAlong(c[1], axis)), c[1]);
  if (c[2]) places = places + Along(0, c[2], c[1]);
  if (Choice(c, "mode", {"linear", "circular"}) == "circular") {
    places = Binary("Mod", places, SizeAlong(c[0], axis));
  }
  return {Op("ScatterElements", {c[0], Expand(places, ShapeOf(c[1])), c[1]}, {{"axis", axis}})};
}

Values OneHot(const Call& c) {
  const Value depth = Reshape(Cast(c[1], DType::kInt64), Dims{});
  const int64_t axis = c.attributes.Int("axis", -1);
  const Value given = Unsqueeze(Cast(c[0], DType::kInt64), {axis});
  const Value is_hot =
      Equal(Where(given < 0, given + depth, given), Along(axis, Positions(depth), given));
  const Value values = Reshape(c[2], Dims{2});
  return {Where(is_hot, Slice(values, 0, 1, 2), Slice(values, 0, 0, 1))};
}

Values Compress(const Call& c) {
  const Value x = c.attributes.Has("axis") ? c[0] : Flat(c[0]);
  return {Gather(x, Flat(Unary("NonZero", Flat(c[1]))), c.attributes.Int("axis", 0))};
}

// The gradient of each distinct element goes to its first occurrence.
Values Unique(const Call& c) {
  const Value x = c.attributes.Has("axis") ? c[0] : Flat(c[0]);
  const Values found = Ops(3, "ortt::Occurrences", {Widened(x)}, c.attributes);
  return {Gather(x, found[0], c.attributes.Int("axis", 0)), found[0], found[1], found[2]};
}

}  // namespace

void DefineIndexing(Registry& registry) {
  DefinePair(registry, {"Gather", "ortt::IndexPut", GatheredShape, {"accumulate", 1}});
  DefinePair(registry, {"GatherElements", "ScatterElements", ElementsShape, {"reduction", "add"}});
  registry.Add(TopK("TopK"));
  registry.Add(TopK("ortt::UnstableTopK"));
  registry.Edit("ortt::UnstableTopK").portable = [](const Call& c) {
    const Value k = c[1] ? c[1] : SizeAlong(c[0], c.attributes.Int("axis", -1));
    return Ops(2, "TopK", {c[0], k}, c.attributes);
  };
  registry.Edit("ortt::IndexPut").portable = PortableIndexPut;
  registry.Edit("ScatterElements").expand = ScatterMean;
  registry.Add(LinearComposite("GatherND", GatherNd));
  registry.Edit("GatherND").portable_gradient = GradientOfCopies;
  registry.Add({.name = "ScatterND", .lower = ScatterNd, .gradient = ScatterNdGradient});
  registry.Add({.name = "TensorScatter", .expand = TensorScatter});
  registry.Add({.name = "OneHot", .expand = OneHot});
  registry.Add({.name = "Compress", .expand = Compress});
  registry.Add({.name = "Unique", .expand = Unique});
  for (const char* name : {"NonZero", "NonMaxSuppression", "ortt::Occurrences"}) {
    registry.Add({.name = name, .type = AlwaysType(DType::kInt64), .dynamic = true});
  }
  registry.Edit("ortt::Occurrences").portable = [](const Call& c) {
    const Values all = Ops(4, "Unique", c.inputs, c.attributes);
    return Values(all.begin() + 1, all.end());
  };
  registry.Edit("NonZero").expand = [](const Call& c) {
    return IsHalf(c[0].dtype()) ? Values{Unary("NonZero", Cast(c[0], DType::kBool))} : Values();
  };
}

}  // namespace ortt
