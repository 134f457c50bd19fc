// Kernels that visit each window of a channels-last image: Unfold, Fold and max pooling.
#include <algorithm>

#include "training_ops/cpu/kernels.h"
#include "training_ops/cpu/window_walk.h"

namespace ortt::cpu {
namespace {

using enum WindowWalk::Direction;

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
  return [=, walk = WindowWalk(context, window, kForward)](const KernelArgs& args) {
    walk(args, [&](const WindowRun& run) {
      for (int64_t index = 0; index < run.count; ++index) {
        T* patch = args.out<T>(0) + (run.target + index) * channels * kernel;
        if (std::ssize(run.taps) < kernel) std::fill_n(patch, channels * kernel, 0);
        for (const Tap tap : run.taps) {
          const T* source = args.in<T>(0) + (tap.pixel + index * run.source_step) * channels;
          for (int64_t c = 0; c < channels; ++c) patch[c * kernel + tap.kernel] = source[c];
        }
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
  return [=, walk = WindowWalk(context, window, kBackward)](const KernelArgs& args) {
    walk(args, [&](const WindowRun& run) {
      for (int64_t index = 0; index < run.count; ++index) {
        T* sums = args.out<T>(0) + (run.target + index * run.target_step) * channels;
        std::fill_n(sums, channels, 0);
        for (const Tap tap : run.taps) {
          const T* source = args.in<T>(0) + (tap.pixel + index) * channels * kernel + tap.kernel;
          for (int64_t c = 0; c < channels; ++c) sums[c] += source[c * kernel];
        }
      }
    });
  };
}

template <typename T>
Kernel MaxPool(KernelContext& context) {
  const Window window = ChannelsLastInput(context, 0);
  ChooseChannelsLast(context);
  return [channels = window.channels, walk = WindowWalk(context, window, kForward),
          loops = ChannelLoops<T>::Find()](const KernelArgs& args) {
    walk(args,
         [&](const WindowRun& run) { loops.max(run, channels, args.in<T>(0), args.out<T>(0)); });
  };
}

// Finds each window's largest element again, so that forward saves no indices.
template <typename T>
Kernel MaxPoolGrad(KernelContext& context) {
  const Window window = ChannelsLastInput(context, 1);
  context.RequireOrder(0, ChannelsLast(context.input(0).rank()));
  ChooseChannelsLast(context);
  const int64_t channels = window.channels;
  // Windows overlap, so the images are cut into bands, of which every other one runs at a time.
  const int64_t rows = window.kernel.size() > 1 ? window.output[0] : 1;
  const int64_t least_rows = CeilDiv(window.kernel[0] * window.dilations[0], window.strides[0]);
  const int64_t bands =
      std::clamp<int64_t>(rows / least_rows, 1, 2 * CeilDiv(context.threads(), window.batch));
  const int64_t size = context.output(0).count(), pairs = CeilDiv(bands, 2);
  const Workers fillers(context.threads(), size);
  const Workers workers(context.threads(), window.batch * pairs, size / window.batch / pairs);
  return [=, batch = window.batch, walk = WindowWalk(context, window, kForward),
          loops = ChannelLoops<T>::Find()](const KernelArgs& args) {
    T* const dx = args.out<T>(0);
    fillers.Split([&](int, int64_t begin, int64_t end) { std::fill(dx + begin, dx + end, 0); });
    const int64_t runs_in_row = walk.count() / batch / rows;
    for (const int64_t parity : {0, 1}) {
      workers.Share([&](int worker, int64_t item) {
        const auto start = [&](int64_t band) {
          return (item / pairs * rows + rows * std::min(band, bands) / bands) * runs_in_row;
        };
        const int64_t band = item % pairs * 2 + parity;
        walk.Visit(args, worker, start(band), start(band + 1), [&](const WindowRun& run) {
          loops.add_max_gradient(run, channels, args.in<T>(1), args.in<T>(0), dx);
        });
      });
    }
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
