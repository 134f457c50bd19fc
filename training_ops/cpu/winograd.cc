#include "training_ops/cpu/winograd.h"

#include <algorithm>
#include <array>

#include "core/base/switches.h"
#include "training_ops/cpu/packed_product.h"
#include "training_ops/simd/tuning.h"
#include "training_ops/simd/winograd.h"

namespace ortt::cpu {
namespace {

using Transform = WinogradLoops::Transform;
using Points = std::array<float*, 36>;

// How a result is cut into square tiles, and its tiles into passes whose transforms stay in cache.
struct Tiles {
  Tiles(const Convolution& conv, const Dims& result, int64_t tile_side, int64_t threads = 1)
      : side(tile_side),
        points((side + 2) * (side + 2)),
        down(CeilDiv(result[2], side)),
        across(CeilDiv(result[3], side)),
        count(result[0] * down * across) {
    // Short passes also keep the sums of the weights' gradient accurate. But each reads all the
    // weights, and has to occupy every thread.
    const int64_t most = std::max({int64_t{128}, std::min(conv.w[0], conv.w[1]), 32 * threads});
    in_pass = CeilDiv(count, CeilDiv(count, most));
  }

  // In multiplications. Transforming one element was measured to cost about 36.
  double Cost(const Convolution& conv) const {
    const int64_t weights = conv.w[0] * conv.w[1], pixel = conv.w[0] + conv.w[1];
    return static_cast<double>(points) *
           (static_cast<double>(count) * static_cast<double>(weights + 36 * pixel) +
            36 * static_cast<double>(weights));
  }

  int64_t side, points, down, across, count, in_pass;
};

// Only gradients may use large tiles. In those, rounding errors spread from each pixel to the whole
// tile. In forward, that would break the exact zeros and ties on which ReLU and max pooling decide.
Tiles TilesOfGradient(const Convolution& conv, const Dims& result, int threads) {
  const Tiles small(conv, result, 2, threads), large(conv, result, 4, threads);
  return large.Cost(conv) < small.Cost(conv) && IsEnabled("large-tiles") ? large : small;
}

// Transformed tiles in scratch memory: one matrix for each of a tile's points.
class Planes {
 public:
  // The padding keeps the points of one tile from mapping to the same cache set.
  Planes(KernelContext& context, int64_t points, int64_t rows, int64_t columns)
      : layout_{DType::kFloat32,
                {points, rows, columns},
                {RoundUp(rows * columns, 1024) + 80, columns, 1}},
        memory_(context, points * layout_.strides[0]) {}

  const Layout& layout() const { return layout_; }
  Layout Transposed() const { return layout_.Permuted(Dims{0, 2, 1}); }
  float* data(const KernelArgs& args) const { return memory_(args); }

  Points Row(const KernelArgs& args, int64_t row) const {
    Points points{};
    for (int64_t point = 0; point < layout_.shape[0]; ++point) {
      points[point] = memory_(args) + point * layout_.strides[0] + row * layout_.strides[1];
    }
    return points;
  }

 private:
  Layout layout_;
  ScratchArray<float> memory_;
};

// A channels-last image, and the transforms of one pass of its tiles.
class TiledImage {
 public:
  // The convolution's input has `pads`, and its tiles overlap. Its result has none.
  TiledImage(KernelContext& context, const Tiles& tiles, const Dims& shape, const Dims& pads = {})
      : tiles_(tiles),
        channels_(shape[1]),
        height_(shape[2]),
        width_(shape[3]),
        side_(pads.empty() ? tiles.side : tiles.side + 2),
        pads_(pads.empty() ? Dims{0, 0} : pads),
        planes_(context, tiles.points, tiles.in_pass, channels_),
        workers_(context.threads(), tiles.in_pass, tiles.points * channels_),
        outside_(context, channels_, workers_.size()) {}

  const Planes& planes() const { return planes_; }

  // Both take the tiles from `first` on.
  void Gather(const KernelArgs& args, Transform transform, const float* image,
              int64_t first) const {
    Each(args, const_cast<float*>(image), first, [&](const Points& pixels, const Points& points) {
      transform(pixels.data(), points.data(), channels_);
    });
  }

  void Scatter(const KernelArgs& args, Transform transform, float* image, int64_t first) const {
    Each(args, image, first, [&](const Points& pixels, const Points& points) {
      transform(points.data(), pixels.data(), channels_);
    });
  }

 private:
  // Pixels outside the image point to a scratch row, so reads give zeros and writes are discarded.
  // So do those of the tiles that fill the last pass.
  template <typename Visitor>
  void Each(const KernelArgs& args, float* image, int64_t first, Visitor visit) const {
    workers_.Split([&](int worker, int64_t begin, int64_t end) {
      float* const outside = outside_(args, worker);
      std::fill_n(outside, channels_, 0);
      Points pixels{};
      for (int64_t tile = first + begin; tile < first + end; ++tile) {
        const int64_t top = tile / tiles_.across % tiles_.down * tiles_.side - pads_[0];
        const int64_t left = tile % tiles_.across * tiles_.side - pads_[1];
        const int64_t rows_before = tile / (tiles_.across * tiles_.down) * height_;
        const int64_t height = tile < tiles_.count ? height_ : 0;
        auto* pixel = pixels.begin();
        for (int64_t y = top; y < top + side_; ++y) {
          for (int64_t x = left; x < left + side_; ++x) {
            const bool is_inside = y >= 0 && y < height && x >= 0 && x < width_;
            *pixel++ = is_inside ? image + ((rows_before + y) * width_ + x) * channels_ : outside;
          }
        }
        visit(pixels, planes_.Row(args, tile - first));
      }
    });
  }

  Tiles tiles_;
  int64_t channels_, height_, width_, side_;
  Dims pads_;
  Planes planes_;
  Workers workers_;
  ScratchArray<float> outside_;
};

// Transforms between weights of [filters, channels, 3, 3] and planes of [filters, channels]. One
// filter at a time is transposed, in the cache, so that the transforms run along its channels.
class Filters {
 public:
  Filters(KernelContext& context, const Tiles& tiles, const Dims& shape)
      : channels_(shape[1]),
        pitch_(RoundUp(channels_, 16)),
        planes_(context, tiles.points, shape[0], channels_),
        workers_(context.threads(), shape[0], tiles.points * channels_),
        taps_(context, kTaps * pitch_, workers_.size()) {}

  const Planes& planes() const { return planes_; }

  void Gather(const KernelArgs& args, Transform transform, const float* weights,
              bool is_flipped) const {
    workers_.Split([&](int worker, int64_t begin, int64_t end) {
      auto taps = Taps(args, worker);
      if (is_flipped) std::ranges::reverse(taps);
      for (int64_t filter = begin; filter < end; ++filter) {
        const Matrix own(weights + filter * channels_ * kTaps, DType::kFloat32, kTaps, 1);
        pack_as_columns_(own.lines, channels_, kTaps, {taps_(args, worker), pitch_});
        transform(taps.data(), planes_.Row(args, filter).data(), channels_);
      }
    });
  }

  void Scatter(const KernelArgs& args, Transform transform, float* weights) const {
    workers_.Split([&](int worker, int64_t begin, int64_t end) {
      const auto taps = Taps(args, worker);
      for (int64_t filter = begin; filter < end; ++filter) {
        transform(planes_.Row(args, filter).data(), taps.data(), channels_);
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
  Planes planes_;
  Workers workers_;
  ScratchArray<float> taps_;
  PanelLoops::Pack pack_as_columns_ = PanelLoops::Find().pack_as_columns;
  decltype(GemmLoops<float>::copy) copy_ = GemmLoops<float>::Find().copy;
};

void NameMethod(KernelContext& context, const Tiles& tiles) {
  context.NameMethod(Format("Winograd {0}x{0}", tiles.side));
}

// The input's gradient is a convolution too, with the weights flipped and transposed.
Kernel Convolve(KernelContext& context, const Convolution& conv, bool is_gradient) {
  const Dims& pads = conv.window.pads_before;
  const Tiles tiles = is_gradient ? TilesOfGradient(conv, conv.x, context.threads())
                                  : Tiles(conv, conv.y, 2, context.threads());
  NameMethod(context, tiles);
  context.RequireRowMajor(1);
  context.ChooseOrder(0, ChannelsLast(4));
  const TiledImage from(context, tiles, is_gradient ? conv.y : conv.x,
                        is_gradient ? Dims{2 - pads[0], 2 - pads[1]} : pads);
  const TiledImage to(context, tiles, is_gradient ? conv.x : conv.y);
  const Filters filters(context, tiles, conv.w);
  const Layout w = is_gradient ? filters.planes().layout() : filters.planes().Transposed();
  const PackedProduct multiply(context, {from.planes().layout(), w, to.planes().layout()});
  return [=, loops = WinogradLoops::Find(tiles.side)](const KernelArgs& args) {
    filters.Gather(args, loops.from_weights, args.in<float>(1), is_gradient);
    for (int64_t first = 0; first < tiles.count; first += tiles.in_pass) {
      from.Gather(args, loops.from_input, args.in<float>(0), first);
      multiply(args,
               {from.planes().data(args), filters.planes().data(args), to.planes().data(args)});
      to.Scatter(args, loops.to_output, args.out<float>(0), first);
    }
  };
}

Kernel WeightGradient(KernelContext& context, const Convolution& conv) {
  const Tiles tiles = TilesOfGradient(conv, conv.y, context.threads());
  NameMethod(context, tiles);
  context.RequireOrder(1, ChannelsLast(4));
  const TiledImage x(context, tiles, conv.x, conv.window.pads_before), dy(context, tiles, conv.y);
  const Filters dw(context, tiles, conv.w);
  const PackedProduct multiply(
      context, {dy.planes().Transposed(), x.planes().layout(), dw.planes().layout()});
  return [=, loops = WinogradLoops::Find(tiles.side)](const KernelArgs& args) {
    float* const sums = dw.planes().data(args);
    for (int64_t first = 0; first < tiles.count; first += tiles.in_pass) {
      x.Gather(args, loops.from_input, args.in<float>(1), first);
      dy.Gather(args, loops.from_output_gradient, args.in<float>(0), first);
      multiply(args, {.a = dy.planes().data(args),
                      .b = x.planes().data(args),
                      .c = sums,
                      .addend = first > 0 ? sums : nullptr});
    }
    dw.Scatter(args, loops.to_weight_gradient, args.out<float>(0));
  };
}

}  // namespace

bool SuitsWinograd(const Convolution& conv) {
  // The transforms cost more than they save if there are few channels, or too few tiles to amortise
  // the filters' transform.
  constexpr int64_t kLeastChannels = 32, kLeastTiles = 64;
  const Window& window = conv.window;
  if (conv.groups != 1 || window.kernel != Dims{3, 3} || window.strides != Dims{1, 1} ||
      window.dilations != Dims{1, 1})
    return false;
  return std::min(conv.x[1], conv.y[1]) >= kLeastChannels &&
         Tiles(conv, conv.y, 2).count >= kLeastTiles && Tuning::ForThisProcessor().winograd &&
         IsEnabled("winograd") &&
         IsEnabled("packed-products");  // It multiplies with the packed loops.
}

Kernel PrepareWinograd(KernelContext& context, const Convolution& conv) {
  context.RequireOrder(0, ChannelsLast(4));
  const std::string& op = context.call().op;
  return op == "ortt::ConvGradWeight" ? WeightGradient(context, conv)
                                      : Convolve(context, conv, op != "Conv");
}

}  // namespace ortt::cpu
