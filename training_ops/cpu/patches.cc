// Kernels that visit each window of a channels-last image: Unfold, Fold and max pooling.
#include <algorithm>

#include "training_ops/cpu/kernels.h"
#include "training_ops/cpu/tap_table.h"

namespace ortt::cpu {
namespace {

Window ChannelsLastInput(KernelContext& context, int index) {
  const Layout x = context.RequireOrder(index, ChannelsLast(context.input(index).rank()));
  return {context.call().attributes, x.shape};
}

void ChooseChannelsLast(KernelContext& context) {
  context.ChooseOrder(0, ChannelsLast(context.output(0).rank()));
}

template <typename T>
Kernel Unfold(KernelContext& context) {
  const Window window = ChannelsLastInput(context, 0);
  const int64_t channels = window.channels;
  const int64_t kernel = Product(window.kernel);
  const Workers workers(context.threads(), window.batch * Product(window.output), channels, kernel);
  return [=, table = TapTable::Forward(window)](const KernelArgs& args) {
    workers.Each([&](int64_t pixel) {
      const T* image = args.in<T>(0) + pixel / table.targets() * table.sources() * channels;
      T* patch = args.out<T>(0) + pixel * channels * kernel;
      const Taps taps = table[pixel % table.targets()];
      if (std::ssize(taps) < kernel) std::fill_n(patch, channels * kernel, 0);
      for (const Tap tap : taps) {
        const T* source = image + tap.pixel * channels;
        for (int64_t c = 0; c < channels; ++c) patch[c * kernel + tap.kernel] = source[c];
      }
    });
  };
}

template <typename T>
Kernel Fold(KernelContext& context) {
  const Window window(context.call().attributes, context.output(0).shape);
  context.RequireRowMajor(0);
  ChooseChannelsLast(context);
  const int64_t channels = window.channels;
  const int64_t kernel = Product(window.kernel);
  const Workers workers(context.threads(), window.batch * Product(window.input), channels, kernel);
  return [=, table = TapTable::Backward(window)](const KernelArgs& args) {
    workers.Each([&](int64_t pixel) {
      const T* patches =
          args.in<T>(0) + pixel / table.targets() * table.sources() * channels * kernel;
      T* sums = args.out<T>(0) + pixel * channels;
      std::fill_n(sums, channels, 0);
      for (const Tap tap : table[pixel % table.targets()]) {
        const T* source = patches + tap.pixel * channels * kernel + tap.kernel;
        for (int64_t c = 0; c < channels; ++c) sums[c] += source[c * kernel];
      }
    });
  };
}

template <typename T>
Kernel MaxPool(KernelContext& context) {
  const Window window = ChannelsLastInput(context, 0);
  ChooseChannelsLast(context);
  const int64_t channels = window.channels;
  const Workers workers(context.threads(), window.batch * Product(window.output), channels,
                        Product(window.kernel));
  return [=, table = TapTable::Forward(window),
          loops = ChannelLoops<T>::Find()](const KernelArgs& args) {
    workers.Each([&](int64_t pixel) {
      const T* image = args.in<T>(0) + pixel / table.targets() * table.sources() * channels;
      loops.max(table[pixel % table.targets()], channels, image, args.out<T>(0) + pixel * channels);
    });
  };
}

// Finds each window's largest element again, so that forward saves no indices.
template <typename T>
Kernel MaxPoolGrad(KernelContext& context) {
  const Window window = ChannelsLastInput(context, 1);
  context.RequireOrder(0, ChannelsLast(context.input(0).rank()));
  ChooseChannelsLast(context);
  const int64_t channels = window.channels;
  const int64_t image_size = channels * Product(window.input);
  const Workers workers(context.threads(), window.batch, image_size);
  return [=, table = TapTable::Forward(window),
          loops = ChannelLoops<T>::Find()](const KernelArgs& args) {
    workers.Each([&](int64_t image) {
      T* dx = args.out<T>(0) + image * image_size;
      std::fill_n(dx, image_size, 0);
      for (int64_t pixel = 0; pixel < table.targets(); ++pixel) {
        loops.add_max_gradient(table[pixel], channels, args.in<T>(1) + image * image_size,
                               args.in<T>(0) + (image * table.targets() + pixel) * channels, dx);
      }
    });
  };
}

}  // namespace

void AddPatchKernels(KernelTable& table) {
  table["ortt::Unfold"] = ForFloats([]<typename T>(T, KernelContext& c) { return Unfold<T>(c); });
  table["ortt::Fold"] = ForFloats([]<typename T>(T, KernelContext& c) { return Fold<T>(c); });
  table["MaxPool"] = ForFloats([]<typename T>(T, KernelContext& c) { return MaxPool<T>(c); });
  table["ortt::MaxPoolGrad"] =
      ForFloats([]<typename T>(T, KernelContext& c) { return MaxPoolGrad<T>(c); });
}

}  // namespace ortt::cpu
