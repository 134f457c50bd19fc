// Runs a fused element-wise node, tile by tile.
#include <algorithm>

#include "training_ops/common/layouts.h"
#include "training_ops/cpu/kernels.h"
#include "training_ops/cpu/loop_nest.h"
#include "training_ops/cpu/tile_program.h"
#include "training_ops/cpu/zero_results.h"
#include "training_ops/definitions/primitives.h"
#include "training_ops/passes/fuse_elementwise.h"

namespace ortt::cpu {
namespace {

// The tiles that a program works on should fit in this much of the first-level cache.
constexpr int64_t kCacheBytes = 24576;
constexpr int64_t kLeastTile = 256;
constexpr int64_t kLargestTile = 2048;
// Partial sums of about this many rows are kept in float32.
constexpr int64_t kRowsInFloatSum = 32;
// For fewer elements, generating code takes longer than it is likely to save.
constexpr int64_t kLeastToCompile = 2048;

using Home = TileProgram::Home;

LoopNest MakeLoops(const FusedLayout& layout) {
  return {layout.shape, layout.order, layout.strides};
}

// A tile is several whole rows or a part of one row, so that it is contiguous in a dense tensor.
Extent ChooseTile(const LoopNest& nest, const TileProgram& program) {
  const int64_t tiles = program.register_count + std::ssize(program.summed);
  const int64_t elements =
      std::clamp(kCacheBytes / (tiles * program.widest_element), kLeastTile, kLargestTile);
  const int64_t pieces = std::max<int64_t>((nest.columns() + elements / 2) / elements, 1);
  const int64_t columns =
      pieces > 1 ? RoundUp(CeilDiv(nest.columns(), pieces), 64) : nest.columns();
  // One chain passes over a tile only once, so the tile need not fit in the cache.
  if (program.register_count == 0 && program.instructions.size() == 1 &&
      program.instructions[0].chain && nest.columns() <= 2 * kLargestTile)
    return {std::min(kRowsInFloatSum, nest.rows()), nest.columns()};
  return {
      std::clamp<int64_t>(elements / nest.columns(), 1, std::min(nest.rows(), 2 * kRowsInFloatSum)),
      columns};
}

// The operands with their axes in the order of the loops, so that each element is an item.
std::shared_ptr<const Items> DeclareElements(KernelContext& context, const LoopNest& nest) {
  Items::Inputs inputs;
  std::vector<Layout> outputs;
  for (int index = 0; index < std::ssize(context.call().inputs); ++index) {
    const Layout input = context.input(index);
    inputs.emplace_back();
    if (input.count() > 1) inputs.back() = {input.dtype, nest.shape, nest.strides[index]};
  }
  for (int index = 0; index < context.call().output_count; ++index)
    outputs.push_back(
        {context.output(index).dtype, nest.shape, nest.strides[inputs.size() + index]});
  return Items::Declare(context, Product(nest.shape), std::move(inputs), outputs);
}

class FusedKernel {
 public:
  FusedKernel(KernelContext& context, const Graph& body)
      : nest_(MakeLoops(FusedLayout(context))),
        items_(DeclareElements(context, nest_)),
        zeros_(context),
        program_(body, nest_, Product(nest_.shape) >= kLeastToCompile && Chain::IsAvailable()),
        tile_(ChooseTile(nest_, program_)),
        shared_loops_(SharedLoops(context.threads())),
        threads_(context.threads()),
        workers_(threads_, Product(nest_.shape), CeilDiv(std::ssize(body.nodes), 2)),
        // The padding keeps the registers from mapping to the same cache sets.
        register_bytes_(RoundUp(tile_.rows * tile_.columns * program_.widest_element, kAlignment) +
                        kAlignment),
        registers_(context, register_bytes_ * program_.register_count, workers_.size()),
        pointers_(context, std::ssize(body.values), workers_.size()),
        strided_(context, std::ssize(body.values), workers_.size()),
        chain_tiles_(context, std::ssize(body.values), workers_.size()),
        position_(context, std::ssize(nest_.shape), workers_.size()),
        gathered_(context, std::ssize(body.inputs), workers_.size()) {
    for (int index = 0; index < std::ssize(body.inputs); ++index) {
      inputs_.push_back(MakeOperand(body, body.inputs[index], index, index));
    }
    for (int index = 0; index < std::ssize(body.outputs); ++index) AddOutput(context, body, index);
    for (const ValueInfo& value : body.values) element_sizes_.push_back(SizeOf(value.dtype));
    if (std::ranges::any_of(program_.instructions, [](auto& step) { return !!step.chain; }))
      context.NameMethod("generated code");
    if (shared_loops_ < std::ssize(nest_.shape))
      grain_ = Product(SubDims(nest_.shape, shared_loops_));
  }

  void operator()(const KernelArgs& args) const {
    for (const Sum& sum : sums_) {
      Workers(threads_, sum.count, sum.parts).Split([&](int, int64_t begin, int64_t end) {
        for (int part = 0; part < sum.parts; ++part)
          std::fill(sum.totals(args, part) + begin, sum.totals(args, part) + end, 0);
      });
    }
    const Region zeros = zeros_.Find(args, *items_);
    Region work = items_->Needed(args);
    if (!zeros.empty()) work = work - zeros;
    workers_.Over(work, grain_, [&](int worker, int64_t begin, int64_t end) {
      RunElements(args, worker, begin, end);
    });
    for (const Sum& sum : sums_) Finish(sum, args);
    items_->FillSkipped(args, zeros);
  }

 private:
  struct Operand {
    ValueId value;
    int index;  // Among the node's inputs, or among its outputs.
    int64_t element_size;
    Extent strides;
    Dims loop_strides;
    TileCopy gather;

    int64_t Offset(const int64_t* position) const {
      int64_t offset = 0;
      for (size_t loop = 0; loop < loop_strides.size(); ++loop)
        offset += position[loop] * loop_strides[loop];
      return offset;
    }
  };

  // Sums accumulate in double. Each worker has its own copy of the totals (a part), unless no two
  // workers add to the same total.
  struct Sum {
    Operand operand;
    TileSum loop;
    int64_t count;
    int parts;
    ScratchArray<double> totals;
    ValueId terms;
    ScratchArray<float> columns;  // Each worker's row, for Home::kColumnSums.
  };

  // What a register holds, so that a broadcast input is not gathered again for each tile.
  struct Gathered {
    int64_t offset = 0;
    Extent size;

    bool operator==(const Gathered&) const = default;
  };

  bool HasRow(const Sum& sum) const {
    return program_.homes[sum.operand.value] == Home::kColumnSums;
  }

  // The number of outer loops to divide among the workers: the fewest that balance the load.
  int64_t SharedLoops(int64_t threads) const {
    int64_t loops = 1;
    while (loops < std::ssize(nest_.shape) && Product(SubDims(nest_.shape, 0, loops)) < 8 * threads)
      ++loops;
    return loops;
  }

  Operand MakeOperand(const Graph& body, ValueId value, int index, size_t in_nest) const {
    const DType dtype = body.values[value].dtype;
    return {value,
            index,
            SizeOf(dtype),
            {nest_.row_stride(in_nest), nest_.column_stride(in_nest)},
            nest_.strides[in_nest],
            FindTileCopy(dtype)};
  }

  void AddOutput(KernelContext& context, const Graph& body, int index) {
    Operand operand = MakeOperand(body, body.outputs[index], index, body.inputs.size() + index);
    if (program_.summed[index] == kNoValue) {
      for (const Operand& input : inputs_) {
        if (program_.MayOverwrite(operand.value, input.value))
          context.AllowInPlace(index, input.index);
      }
      outputs_.push_back(std::move(operand));
      return;
    }
    int parts = 1;
    for (int64_t loop = 0; loop < shared_loops_; ++loop) {
      if (nest_.shape[loop] > 1 && operand.loop_strides[loop] == 0) parts = workers_.size();
    }
    const Layout layout = context.output(index);
    const bool has_row = program_.homes[operand.value] == Home::kColumnSums;
    if (has_row) parts = workers_.size();
    sums_.push_back({std::move(operand), FindTileSum(layout.dtype), layout.count(), parts,
                     ScratchArray<double>(context, layout.count(), parts), program_.summed[index],
                     ScratchArray<float>(context, has_row ? layout.count() : 0, workers_.size())});
  }

  void RunElements(const KernelArgs& args, int worker, int64_t begin, int64_t end) const {
    void** pointers = pointers_(args, worker);
    for (size_t value = 0; value < program_.registers.size(); ++value) {
      pointers[value] =
          registers_(args, worker) + std::max(program_.registers[value], 0) * register_bytes_;
    }
    std::fill_n(gathered_(args, worker), inputs_.size(), Gathered());
    int64_t* position = position_(args, worker);
    const Dims& shape = nest_.shape;
    const int64_t last = std::ssize(shape) - 1;
    for (int64_t loop = last, rest = begin; loop >= 0; rest /= shape[loop--])
      position[loop] = rest % shape[loop];
    for (const Sum& sum : sums_) {
      if (HasRow(sum)) std::fill_n(sum.columns(args, worker), sum.count, 0);
    }
    for (int64_t left = end - begin, unwidened = 0; left > 0;) {
      Extent size = {1, std::min({tile_.columns, shape[last] - position[last], left})};
      if (size.columns == shape[last]) {
        size.rows = std::min(tile_.rows, nest_.rows() - position[last - 1]);
        if (size.rows * size.columns > left) size.rows = left / size.columns;
      }
      RunTile(args, worker, size);
      left -= size.rows * size.columns;
      unwidened += size.rows * size.columns;
      if (left == 0 || unwidened >= kRowsInFloatSum * shape[last]) {
        WidenColumnSums(args, worker);
        unwidened = 0;
      }
      position[last] += size.columns;
      position[last - 1] += size.rows - 1;
      for (int64_t loop = last; loop > 0 && position[loop] == shape[loop]; --loop) {
        position[loop] = 0;
        ++position[loop - 1];
      }
    }
  }

  void WidenColumnSums(const KernelArgs& args, int worker) const {
    for (const Sum& sum : sums_) {
      if (!HasRow(sum)) continue;
      sum.loop(sum.columns(args, worker), {1, sum.count}, sum.totals(args, worker), {0, 1});
      std::fill_n(sum.columns(args, worker), sum.count, 0);
    }
  }

  double* TotalsOfTile(const Sum& sum, const KernelArgs& args, int worker) const {
    return sum.totals(args, sum.parts > 1 ? worker : 0) +
           sum.operand.Offset(position_(args, worker));
  }

  // Finds the tile in each input and output, and gathers the inputs that need it.
  void Locate(const KernelArgs& args, int worker, Extent size) const {
    void** pointers = pointers_(args, worker);
    ChainTile* strided = strided_(args, worker);
    const int64_t* position = position_(args, worker);
    for (const Operand& input : inputs_) {
      const Gathered wanted = {input.Offset(position), size};
      void* source =
          static_cast<std::byte*>(args.inputs[input.index]) + wanted.offset * input.element_size;
      strided[input.value] = {source, input.strides.rows * input.element_size};
      if (program_.registers[input.value] < 0 || (tile_.rows == 1 && input.strides.columns == 1)) {
        pointers[input.value] = source;
      } else if (std::exchange(gathered_(args, worker)[input.index], wanted) != wanted) {
        input.gather(source, input.strides, pointers[input.value], {size.columns, 1}, size);
      }
    }
    for (const Operand& output : outputs_) {
      pointers[output.value] =
          args.out<std::byte>(output.index) + output.Offset(position) * output.element_size;
    }
    for (const Sum& sum : sums_) {
      strided[sum.operand.value] =
          HasRow(sum) ? ChainTile{sum.columns(args, worker) + sum.operand.Offset(position)}
                      : ChainTile{TotalsOfTile(sum, args, worker),
                                  sum.operand.strides.rows * int64_t{sizeof(double)}};
    }
  }

  void RunTile(const KernelArgs& args, int worker, Extent size) const {
    Locate(args, worker, size);
    void* const* pointers = pointers_(args, worker);
    for (const auto& [loop, in, out, chain, operands] : program_.instructions) {
      if (!chain) {
        loop(pointers[in[0]], pointers[in[1]], pointers[in[2]], pointers[out],
             size.rows * size.columns);
        continue;
      }
      ChainTile* next = chain_tiles_(args, worker);
      for (const ChainOperand& operand : operands) {
        const ValueId value = operand.value;
        *next++ = program_.homes[value] == Home::kTile
                      ? ChainTile{pointers[value], size.columns * element_sizes_[value]}
                      : strided_(args, worker)[value];
      }
      (*chain)(chain_tiles_(args, worker), size);
    }
    for (const Sum& sum : sums_) {
      if (program_.homes[sum.operand.value] != Home::kTile) continue;
      sum.loop(pointers[sum.terms], size, TotalsOfTile(sum, args, worker), sum.operand.strides);
    }
  }

  void Finish(const Sum& sum, const KernelArgs& args) const {
    Workers(threads_, sum.count, sum.parts).Split([&](int, int64_t begin, int64_t end) {
      double* const totals = sum.totals(args);
      for (int part = 1; part < sum.parts; ++part) {
        std::transform(totals + begin, totals + end, sum.totals(args, part) + begin, totals + begin,
                       std::plus());
      }
      if (sum.operand.element_size == sizeof(float)) {
        std::copy(totals + begin, totals + end, args.out<float>(sum.operand.index) + begin);
      } else {
        std::copy(totals + begin, totals + end, args.out<double>(sum.operand.index) + begin);
      }
    });
  }

  LoopNest nest_;
  std::shared_ptr<const Items> items_;
  ZeroResults zeros_;
  TileProgram program_;
  Extent tile_;
  int64_t shared_loops_;
  int64_t grain_ = kAlignment;  // Workers' shares are multiples of this many elements.
  int threads_;
  Workers workers_;
  int64_t register_bytes_;
  ScratchArray<std::byte> registers_;
  // For each value: where its dense tile is, and where it is if its home is another.
  ScratchArray<void*> pointers_;
  ScratchArray<ChainTile> strided_;
  ScratchArray<ChainTile> chain_tiles_;  // The arguments of one chain.
  ScratchArray<int64_t> position_;
  ScratchArray<Gathered> gathered_;
  std::vector<Operand> inputs_, outputs_;
  std::vector<Sum> sums_;
  std::vector<int64_t> element_sizes_;  // For each value.
};

}  // namespace

void AddElementwiseKernels(KernelTable& table) {
  table[kFusedElementwise].prepare = [](KernelContext& context) -> Kernel {
    return FusedKernel(context, *context.call().attributes.Get<Subgraph>("body"));
  };
  // These run only inside a fused node.
  const auto has_loop = [](const Call& call) {
    const DType output = call.builder->registry().Get(call.op).OutputType(call, 0);
    return FindLoop(call.op, call.attributes, call.inputs.back().dtype(), output) != nullptr;
  };
  for (const Primitive& primitive : Primitives())
    table[std::string(primitive.name)].takes = has_loop;
  for (const char* name : {"Cast", "BitCast", "Where"})
    table[name] = {.takes = has_loop, .takes_halves = true};
}

}  // namespace ortt::cpu
