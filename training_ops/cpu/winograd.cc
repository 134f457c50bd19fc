#include "training_ops/cpu/winograd.h"

#include <algorithm>
#include <array>

#include "core/base/switches.h"
#include "training_ops/cpu/packed_product.h"
#include "training_ops/simd/tuning.h"
#include "training_ops/simd/winograd.h"

namespace ortt::cpu {
namespace {

constexpr int64_t kPoints = 16;
using Transform = WinogradLoops::Transform;
using Points = std::array<float*, kPoints>;

// Transformed tiles in scratch memory: one matrix for each of a 4x4 tile's 16 points.
class Planes {
 public:
  // The padding keeps the points of one tile from mapping to the same cache set.
  Planes(KernelContext& context, int64_t rows, int64_t columns)
      : layout_{DType::kFloat32,
                {kPoints, rows, columns},
                {RoundUp(rows * columns, 1024) + 64, columns, 1}},
        memory_(context, kPoints * layout_.strides[0]) {}

  const Layout& layout() const { return layout_; }
  Layout Transposed() const { return layout_.Permuted(Dims{0, 2, 1}); }
  float* data(const KernelArgs& args) const { return memory_(args); }

  Points Row(const KernelArgs& args, int64_t row) const {
    Points points{};
    for (int64_t point = 0; point < kPoints; ++point) {
      points[point] = memory_(args) + point * layout_.strides[0] + row * layout_.strides[1];
    }
    return points;
  }

 private:
  Layout layout_;
  ScratchArray<float> memory_;
};

// Square tiles, two pixels apart, over a channels-last image.
class Tiling {
 public:
  // There is a tile for each 2x2 block of a result of the shape `covered`. The first tile starts
  // `before` pixels above and to the left of the image.
  Tiling(KernelContext& context, const Dims& shape, const Dims& covered, int64_t side, Dims before)
      : channels_(shape[1]),
        height_(shape[2]),
        width_(shape[3]),
        down_(CeilDiv(covered[2], 2)),
        across_(CeilDiv(covered[3], 2)),
        count_(shape[0] * down_ * across_),
        side_(side),
        before_(std::move(before)),
        workers_(context.threads(), count_, kPoints * channels_),
        outside_(context, channels_, workers_.size()) {}

  int64_t count() const { return count_; }

  void Gather(const KernelArgs& args, Transform transform, const float* image,
              const Planes& planes) const {
    Each(args, const_cast<float*>(image), [&](int64_t tile, const Points& pixels) {
      transform(pixels.data(), planes.Row(args, tile).data(), channels_);
    });
  }

  void Scatter(const KernelArgs& args, Transform transform, const Planes& planes,
               float* image) const {
    Each(args, image, [&](int64_t tile, const Points& pixels) {
      transform(planes.Row(args, tile).data(), pixels.data(), channels_);
    });
  }

 private:
  // Pixels outside the image point to a scratch row, so reads give zeros and writes are discarded.
  template <typename Visitor>
  void Each(const KernelArgs& args, float* image, Visitor visit) const {
    workers_.Split([&](int worker, int64_t begin, int64_t end) {
      float* const outside = outside_(args, worker);
      std::fill_n(outside, channels_, 0);
      Points pixels{};
      for (int64_t tile = begin; tile < end; ++tile) {
        const int64_t top = tile / across_ % down_ * 2 - before_[0];
        const int64_t left = tile % across_ * 2 - before_[1];
        float* const own = image + tile / (across_ * down_) * height_ * width_ * channels_;
        auto* pixel = pixels.begin();
        for (int64_t y = top; y < top + side_; ++y) {
          for (int64_t x = left; x < left + side_; ++x) {
            const bool is_inside = y >= 0 && y < height_ && x >= 0 && x < width_;
            *pixel++ = is_inside ? own + (y * width_ + x) * channels_ : outside;
          }
        }
        visit(tile, pixels);
      }
    });
  }

  int64_t channels_, height_, width_, down_, across_, count_, side_;
  Dims before_;
  Workers workers_;
  ScratchArray<float> outside_;
};

// Transforms between weights of [filters, channels, 3, 3] and planes of [filters, channels]. One
// filter at a time is transposed, in the cache, so that the transforms run along its channels.
class Filters {
 public:
  Filters(KernelContext& context, const Dims& shape)
      : channels_(shape[1]),
        pitch_(RoundUp(channels_, 16)),
        workers_(context.threads(), shape[0], kPoints * channels_),
        taps_(context, kTaps * pitch_, workers_.size()) {}

  void Gather(const KernelArgs& args, Transform transform, const float* weights, bool is_flipped,
              const Planes& planes) const {
    workers_.Split([&](int worker, int64_t begin, int64_t end) {
      auto taps = Taps(args, worker);
      if (is_flipped) std::ranges::reverse(taps);
      for (int64_t filter = begin; filter < end; ++filter) {
        const Matrix own(weights + filter * channels_ * kTaps, DType::kFloat32, kTaps, 1);
        pack_as_columns_(own.lines, channels_, kTaps, {taps_(args, worker), pitch_});
        transform(taps.data(), planes.Row(args, filter).data(), channels_);
      }
    });
  }

  void Scatter(const KernelArgs& args, Transform transform, const Planes& planes,
               float* weights) const {
    workers_.Split([&](int worker, int64_t begin, int64_t end) {
      const auto taps = Taps(args, worker);
      for (int64_t filter = begin; filter < end; ++filter) {
        transform(planes.Row(args, filter).data(), taps.data(), channels_);
        copy_({taps[0], 1, pitch_}, channels_, kTaps,
              {weights + filter * channels_ * kTaps, kTaps});
      }
    });
  }

 private:
  static constexpr int64_t kTaps = 9;

  std::array<float*, kTaps> Taps(const KernelArgs& args, int worker) const {
    std::array<float*, kTaps> rows{};
    for (int64_t tap = 0; tap < kTaps; ++tap) rows[tap] = taps_(args, worker) + tap * pitch_;
    return rows;
  }

  int64_t channels_, pitch_;
  Workers workers_;
  ScratchArray<float> taps_;
  PanelLoops::Pack pack_as_columns_ = PanelLoops::Find().pack_as_columns;
  decltype(GemmLoops<float>::copy) copy_ = GemmLoops<float>::Find().copy;
};

// The input's gradient is a convolution too, with the weights flipped and transposed.
Kernel Convolve(KernelContext& context, const Convolution& conv, bool is_gradient) {
  const Dims& from = is_gradient ? conv.y : conv.x;
  const Dims& to = is_gradient ? conv.x : conv.y;
  const Dims& pads = conv.window.pads_before;
  context.RequireRowMajor(1);
  context.ChooseOrder(0, ChannelsLast(4));
  const Tiling sources(context, from, to, 4, is_gradient ? Dims{2 - pads[0], 2 - pads[1]} : pads);
  const Tiling targets(context, to, to, 2, {0, 0});
  const Planes x(context, sources.count(), from[1]);
  const Planes w(context, conv.w[0], conv.w[1]);
  const Planes y(context, sources.count(), to[1]);
  const PackedProduct multiply(context,
                               {x.layout(), is_gradient ? w.layout() : w.Transposed(), y.layout()});
  const Filters filters(context, conv.w);
  return [=, loops = WinogradLoops::Find()](const KernelArgs& args) {
    filters.Gather(args, loops.from_weights, args.in<float>(1), is_gradient, w);
    sources.Gather(args, loops.from_input, args.in<float>(0), x);
    multiply(args, {x.data(args), w.data(args), y.data(args)});
    targets.Scatter(args, loops.to_output, y, args.out<float>(0));
  };
}

Kernel WeightGradient(KernelContext& context, const Convolution& conv) {
  context.RequireOrder(1, ChannelsLast(4));
  const Tiling sources(context, conv.x, conv.y, 4, conv.window.pads_before);
  const Tiling targets(context, conv.y, conv.y, 2, {0, 0});
  const Planes x(context, sources.count(), conv.x[1]);
  const Planes dy(context, sources.count(), conv.y[1]);
  const Planes dw(context, conv.w[0], conv.w[1]);
  const PackedProduct multiply(context, {dy.Transposed(), x.layout(), dw.layout()});
  const Filters filters(context, conv.w);
  return [=, loops = WinogradLoops::Find()](const KernelArgs& args) {
    sources.Gather(args, loops.from_input, args.in<float>(1), x);
    targets.Gather(args, loops.from_output_gradient, args.in<float>(0), dy);
    multiply(args, {dy.data(args), x.data(args), dw.data(args)});
    filters.Scatter(args, loops.to_weight_gradient, dw, args.out<float>(0));
  };
}

}  // namespace

bool SuitsWinograd(const Convolution& conv) {
  // The transforms cost more than they save if there are few channels, if there are too few tiles
  // to amortise the filters' transform, or if the transformed images overflow the last-level cache.
  constexpr int64_t kLeastChannels = 32;
  constexpr int64_t kMostElements = 4 << 20;
  const Window& window = conv.window;
  if (conv.groups != 1 || window.kernel != Dims{3, 3} || window.strides != Dims{1, 1} ||
      window.dilations != Dims{1, 1})
    return false;
  const int64_t tiles = conv.y[0] * CeilDiv(conv.y[2], 2) * CeilDiv(conv.y[3], 2);
  return std::min(conv.x[1], conv.y[1]) >= kLeastChannels && tiles >= 2 * kLeastChannels &&
         kPoints * tiles * (conv.x[1] + conv.y[1]) <= kMostElements &&
         Tuning::ForThisProcessor().winograd && IsEnabled("winograd") &&
         IsEnabled("packed-products");  // It multiplies with the packed loops.
}

Kernel PrepareWinograd(KernelContext& context, const Convolution& conv) {
  context.NameMethod("Winograd");
  context.RequireOrder(0, ChannelsLast(4));
  const std::string& op = context.call().op;
  return op == "ortt::ConvGradWeight" ? WeightGradient(context, conv)
                                      : Convolve(context, conv, op != "Conv");
}

}  // namespace ortt::cpu
