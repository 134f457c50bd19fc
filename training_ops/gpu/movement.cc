// Copies between layouts, and Concat and SliceScatter, which copy into slices of their output.
#include "training_ops/common/layouts.h"
#include "training_ops/common/loops.h"
#include "training_ops/gpu/kernels.h"
#include "training_ops/gpu/walk.h"

namespace ortt::gpu {
namespace {

constexpr int64_t kTile = 16;

// Each work-group transposes a tile in local memory, so that both its reads and its writes are
// coalesced. `rows` is the loop along which the source is contiguous.
Kernel Transposition(Launch& launch, const Loops& loops, int64_t rows) {
  const int64_t columns = std::ssize(loops.shape) - 1;
  Dims others = Iota(columns);
  std::erase(others, rows);
  const Walk walk(launch, "o", loops.shape, others, loops.strides);
  const int64_t tiles = CeilDiv(loops.shape[rows], kTile) * CeilDiv(loops.shape[columns], kTile);
  launch.Size("rows", loops.shape[rows]).Size("columns", loops.shape[columns]).Size("tiles", tiles);
  launch.Size("x_pitch", loops.strides[0][columns]).Size("y_pitch", loops.strides[1][rows]);
  return launch.ForGroups({walk.count * tiles, kLanes},
                          Format(R"(
    LOCAL T tile[16][17];
    const I o = GROUP / tiles, across = (columns + 15) / 16;
    const I row = GROUP % tiles / across * 16, column = GROUP % tiles % across * 16;
    {}
    for (I at = LANE; at < 16 * 16; at += LANES) {{
      const I slow = at / 16, fast = at % 16;
      if (row + fast < rows && column + slow < columns) tile[slow][fast] = x[{} + row + fast + (column + slow) * x_pitch];
    }}
    BARRIER;
    for (I at = LANE; at < 16 * 16; at += LANES) {{
      const I slow = at / 16, fast = at % 16;
      if (row + slow < rows && column + fast < columns) y[{} + (row + slow) * y_pitch + column + fast] = tile[fast][slow];
    }})",
                                 walk.code, walk.offsets[0], walk.offsets[1]));
}

// A whole vector, if both sides are contiguous in blocks of that size.
int64_t CopyWidth(const Loops& loops, DType dtype) {
  const int64_t width = VectorWidth(dtype, loops.shape.empty() ? 1 : loops.shape.back());
  const auto is_in_blocks = [&](const Dims& strides) {
    return strides.back() == 1 && std::ranges::all_of(SubDims(strides, 0, -1), [&](int64_t stride) {
             return stride % width == 0;
           });
  };
  return width > 1 && std::ranges::all_of(loops.strides, is_in_blocks) ? width : 1;
}

Kernel StridedCopy(KernelCache& cache, const Operand& from, const Operand& to) {
  Launch launch(cache, "Copy");
  launch.Type("T", from.layout.dtype).AsCopy();
  const Loops loops(to.layout.shape, to.layout.Order(), {from.layout.strides, to.layout.strides});
  const int64_t rank = std::ssize(loops.shape);
  const int64_t contiguous = std::ranges::find(loops.strides[0], 1) - loops.strides[0].begin();
  if (contiguous < rank - 1 && loops.strides[1].back() == 1 &&
      std::min(loops.shape[contiguous], loops.shape.back()) >= kTile / 2) {
    return Transposition(launch.Pointer("x", from).Pointer("y", to), loops, contiguous);
  }
  const int64_t width = CopyWidth(loops, from.layout.dtype);
  launch.Vectors("x", from, width).Vectors("y", to, width);
  const Walk walk(launch, "k", loops.shape, Iota(rank), loops.strides);
  return launch.ForEach(walk.count / width,
                        Format(R"(
    const I k = i * {0};
    {1}
    const x_vector in = VECTOR(x, {2});
    y_vector out;
    FOR_VECTOR({0}) out.at[e] = in.at[e];
    VECTOR(y, {3}) = out;)",
                               width, walk.code, walk.offsets[0], walk.offsets[1]));
}

// Copies input i into the i-th view of the output. If the views overlap, it does so in order.
KernelDef CopiesInto(std::vector<View> (*views)(KernelContext&), bool overlap) {
  const auto prepare = [=](KernelContext& context, KernelCache& cache) {
    std::vector<Kernel> copies;
    for (const auto& [layout, offset] : views(context)) {
      const Operand part = Operand{Operand::Kind::kOutput, 0, layout}.Shifted(offset);
      copies.push_back(Copy(cache, Operand::Input(context, static_cast<int>(copies.size())), part));
    }
    return overlap ? InSequence(std::move(copies)) : Together(cache, copies);
  };
  return {.prepare = prepare, .takes_halves = true};
}

}  // namespace

Kernel Copy(KernelCache& cache, const Operand& from, const Operand& to) {
  return to.layout.count() == 0 ? Together(cache, {})
                                : StridedCopy(cache, from.AsBits(), to.AsBits());
}

void AddMovementKernels(KernelTable& table) {
  table["Concat"] = CopiesInto(LayOutConcat, /*overlap=*/false);
  table["ortt::SliceScatter"] = CopiesInto(LayOutSliceScatter, /*overlap=*/true);
}

}  // namespace ortt::gpu
