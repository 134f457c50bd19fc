// Chooses how each convolution runs: in oneDNN, or in our depthwise or Winograd loops. A
// convolution that is declined here is lowered to a matrix product.
#include <algorithm>

#include "training_ops/common/layouts.h"
#include "training_ops/cpu/kernels.h"
#include "training_ops/cpu/onednn.h"
#include "training_ops/cpu/tap_table.h"
#include "training_ops/cpu/winograd.h"

namespace ortt::cpu {
namespace {

bool TakesConvolution(const Call& call) {
  const Convolution conv(call);
  if (Product(conv.x) == 0 || Product(conv.y) == 0) return false;
  if (conv.IsDepthwise()) return IsFloat(call[0].dtype());
  if (call[0].dtype() != DType::kFloat32 || conv.x.size() > 5) return false;
  if (conv.groups > 1 || SuitsWinograd(conv)) return true;
  // oneDNN reorders the weights on every call. A matrix product copies the patches instead. That
  // moves less data if there are fewer output pixels than filters, and none for a 1x1 kernel.
  return Product(conv.window.kernel) > 1 && Product(conv.y) / conv.y[1] > conv.y[1];
}

// Serves the forward pass, and the input's gradient when given the transposed table of taps.
template <typename T>
Kernel Depthwise(KernelContext& context, const Convolution& conv, TapTable table) {
  const int64_t rank = std::ssize(conv.x);
  const int64_t channels = conv.groups;
  context.RequireOrder(0, ChannelsLast(rank));
  context.RequireOrder(1, ChannelsInnermost(rank));
  context.ChooseOrder(0, ChannelsLast(rank));
  const Workers workers(context.threads(), conv.x[0] * table.targets(), Product(conv.w));
  return [=, table = std::move(table), loops = ChannelLoops<T>::Find()](const KernelArgs& args) {
    workers.Each([&](int64_t pixel) {
      const T* image = args.in<T>(0) + pixel / table.targets() * table.sources() * channels;
      loops.convolve(table[pixel % table.targets()], channels, image, args.in<T>(1),
                     args.out<T>(0) + pixel * channels);
    });
  };
}

// Each image is summed separately. That bounds the rounding error, and makes the result independent
// of the number of threads.
template <typename T>
Kernel DepthwiseWeightGradient(KernelContext& context, const Convolution& conv) {
  const int64_t rank = std::ssize(conv.x);
  const int64_t channels = conv.groups;
  const int64_t batch = conv.x[0];
  const int64_t size = Product(conv.w);
  context.RequireOrder(0, ChannelsLast(rank));
  context.RequireOrder(1, ChannelsLast(rank));
  context.ChooseOrder(0, ChannelsInnermost(rank));
  const Workers workers(context.threads(), batch, Product(conv.window.output), size);
  const ScratchArray<T> partial(context, batch * size);
  return [=, table = TapTable::Forward(conv.window),
          loops = ChannelLoops<T>::Find()](const KernelArgs& args) {
    workers.Each([&](int64_t image) {
      T* sums = partial(args) + image * size;
      std::fill_n(sums, size, 0);
      const T* x = args.in<T>(1) + image * table.sources() * channels;
      const T* dy = args.in<T>(0) + image * table.targets() * channels;
      for (int64_t pixel = 0; pixel < table.targets(); ++pixel) {
        loops.add_weight_gradient(table[pixel], channels, x, dy + pixel * channels, sums);
      }
    });
    T* dw = std::copy_n(partial(args), size, args.out<T>(0)) - size;
    for (int64_t image = 1; image < batch; ++image) {
      std::transform(dw, dw + size, partial(args) + image * size, dw, std::plus());
    }
  };
}

Kernel Prepare(KernelContext& context) {
  const Convolution conv(context.call());
  if (SuitsWinograd(conv)) return PrepareWinograd(context, conv);
  if (!conv.IsDepthwise()) return PrepareOneDnnConvolution(context, conv);
  return VisitFloat(context.input(0).dtype, [&]<typename T>(T) {
    const std::string& op = context.call().op;
    if (op == "ortt::ConvGradWeight") return DepthwiseWeightGradient<T>(context, conv);
    return Depthwise<T>(
        context, conv,
        op == "Conv" ? TapTable::Forward(conv.window) : TapTable::Backward(conv.window));
  });
}

}  // namespace

void AddConvolutionKernels(KernelTable& table) {
  table["Conv"] = table["ortt::ConvGradInput"] =
      table["ortt::ConvGradWeight"] = {Prepare, TakesConvolution};
}

}  // namespace ortt::cpu
