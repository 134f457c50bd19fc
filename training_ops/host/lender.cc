#include "training_ops/host/lender.h"

#include <algorithm>

#include "training_ops/definitions/formulas.h"
#include "training_ops/definitions/torch_attention.h"
#include "training_ops/definitions/window.h"

namespace ortt {
namespace {

// One call of a lender's function.
struct Loan {
  std::string name;
  Lender::Settings settings;
  std::vector<int> inputs;  // Which of the node's inputs it takes.
};

bool IsConvolution(const std::string& op) {
  return op == "Conv" || op == "ortt::ConvGradInput" || op == "ortt::ConvGradWeight";
}

bool IsAttention(const std::string& op) {
  return op == attention::kInTorch || op == attention::kGradInTorch;
}

// cuDNN's fast kernels have the channels last. torch does not use them for float64, or for one
// axis.
Dims ConvolutionOrder(DType dtype, int64_t rank) {
  return rank > 3 && dtype != DType::kFloat64 ? ChannelsLast(rank) : Iota(rank);
}

bool SuitsConvolution(const Call& call) {
  const Convolution conv(call);
  return IsFloat(call[0].dtype()) && conv.x.size() <= 5 &&
         conv.window.pads_before == conv.window.pads_after &&
         std::min({Product(conv.x), Product(conv.w), Product(conv.y)}) > 0;
}

Loan PrepareConvolution(KernelContext& context) {
  const Convolution conv(context.call());
  const Dims order = ConvolutionOrder(context.input(0).dtype, std::ssize(conv.x));
  context.RequireOrder(0, order);
  context.RequireOrder(1, order);
  context.ChooseOrder(0, order);
  const std::string& op = context.call().op;
  return {op.substr(op.rfind(':') + 1),
          {{"strides", conv.window.strides},
           {"pads", conv.window.pads_before},
           {"dilations", conv.window.dilations},
           {"groups", conv.groups}},
          {0, 1}};
}

// The fused kernels have the heads inside the sequence.
Dims HeadsOrder() { return {0, 2, 1, 3}; }

Loan PrepareAttention(KernelContext& context) {
  using enum attention::Input;
  const Call& call = context.call();
  const bool is_forward = call.op == attention::kInTorch;
  const std::string kernel = attention::TorchKernelFor(call);
  Loan loan = {kernel + (is_forward ? "" : "_backward"),
               {{"scale", KnownScalar(call[kScale]).value()},
                {"ratio", KnownScalar(call[kRatio]).value()},
                {"is_causal", call.attributes.Int("is_causal", 0)},
                {"stream", call.attributes.Int("stream", 0)}},
               {kQuery, kKey, kValue, kMask, kSeed}};
  if (!is_forward) {
    loan.inputs.insert(loan.inputs.end(), {kResult, kStatistics, kGradient, kDrawn});
    context.RequireOrder(kResult, HeadsOrder());
    context.RequireOrder(kGradient, HeadsOrder());
    context.RequireRowMajor(kStatistics);
    context.RequireRowMajor(kDrawn);
  }
  // Slices of one projection are read where they lie. Flash gives each result its input's order,
  // and its backward would copy a result in any other order than this one.
  const bool follows_inputs = kernel == "flash";
  for (const int input : {kQuery, kKey, kValue}) {
    const Layout x = context.input(input);
    const auto is_aligned = [](int64_t stride) { return stride > 0 && stride % 8 == 0; };
    const bool suits =
        x.strides[3] == 1 && std::ranges::all_of(SubDims(x.strides, 0, 3), is_aligned);
    if (!suits || (follows_inputs && input == kQuery && x.Order() != HeadsOrder()))
      context.RequireOrder(input, HeadsOrder());
    if (is_forward && input != kQuery) continue;
    context.ChooseOrder(
        input, follows_inputs && input != kQuery ? context.input(input).Order() : HeadsOrder());
  }
  const auto runs_backwards = [](int64_t stride) { return stride < 0; };
  if (call[kMask] && std::ranges::any_of(context.input(kMask).strides, runs_backwards))
    context.RequireRowMajor(kMask);
  return loan;
}

class BorrowingProvider final : public Provider, public Device {
 public:
  BorrowingProvider(std::shared_ptr<const Provider> provider, std::shared_ptr<const Lender> lender)
      : provider_(std::move(provider)), own_(*provider_->device()), lender_(std::move(lender)) {}

  bool Takes(const Call& call) const override { return Borrows(call) || own_.Takes(call); }

  Kernel Prepare(KernelContext& context) const override {
    const Call& call = context.call();
    if (!Borrows(call)) return own_.Prepare(context);
    const Loan loan =
        IsAttention(call.op) ? PrepareAttention(context) : PrepareConvolution(context);
    context.SupplyOutputs();
    context.NameMethod("torch");
    std::vector<Layout> results;
    for (int index = 0; index < call.output_count; ++index)
      results.push_back(context.output(index));
    Tensors blanks;
    for (const int index : loan.inputs) {
      blanks.push_back(call[index] ? Tensor(context.input(index), nullptr,
                                            ReadsFromHost(call, index) ? nullptr : memory())
                                   : Tensor());
    }
    return [function = lender_->Lend(loan.name, loan.settings, results), blanks,
            positions = loan.inputs](const KernelArgs& args) {
      Tensors inputs = blanks;
      for (size_t index = 0; index < inputs.size(); ++index) {
        Tensor& input = inputs[index];
        if (input)
          input = {input.layout(),
                   {std::shared_ptr<void>(), args.inputs[positions[index]]},
                   input.memory()};
      }
      *args.supplied = function(inputs);
    };
  }

  Dims OrderOfInput(const Graph& graph, const Node& node, int input) const override {
    using enum attention::Input;
    if (IsConvolution(node.op) && input < 2)
      return ConvolutionOrder(graph.values[node.inputs[0]].dtype,
                              std::ssize(graph.shape(node.inputs[0])));
    if (IsAttention(node.op) && (input <= kValue || input == kGradient)) return HeadsOrder();
    return own_.OrderOfInput(graph, node, input);
  }

  bool ReadsFromHost(const Call& call, int input) const override {
    return IsAttention(call.op) && input == attention::kSeed;
  }

  std::string_view name() const override { return provider_->name(); }
  const Device* device() const override { return this; }
  Allocator& allocator() const override { return own_.allocator(); }
  bool Knows(const std::string& op) const override { return provider_->Knows(op); }
  bool CanJoin(const Kernel& kernel) const override { return own_.CanJoin(kernel); }
  JointKernel Join(const std::vector<Kernel>& kernels) const override { return own_.Join(kernels); }
  void Optimize(Graph& graph, const Registry& registry) const override {
    own_.Optimize(graph, registry);
  }
  Kernel PrepareCopy(const Layout& from, const Layout& to, int threads) const override {
    return own_.PrepareCopy(from, to, threads);
  }
  DynamicKernel PrepareDynamic(const Node& node, const Toolchain& toolchain) const override {
    return provider_->PrepareDynamic(node, toolchain);
  }

 private:
  static bool Borrows(const Call& call) {
    return IsAttention(call.op) ? !attention::TorchKernelFor(call).empty()
                                : IsConvolution(call.op) && SuitsConvolution(call);
  }

  std::shared_ptr<const Provider> provider_;
  const Device& own_;
  std::shared_ptr<const Lender> lender_;
};

}  // namespace

std::shared_ptr<const Provider> Borrowing(std::shared_ptr<const Provider> provider,
                                          std::shared_ptr<const Lender> lender) {
  return std::make_shared<BorrowingProvider>(std::move(provider), std::move(lender));
}

}  // namespace ortt
