// Operators that read an image between its pixels: gathers, weighted by an interpolation kernel.
#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "training_ops/definitions/composite.h"
#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/window.h"

namespace ortt {
namespace {

// Keys's cubic convolution kernel, at a distance that is not negative.
Value CubicWeight(Value d, double a) {
  return Where(d <= 1, (d * (a + 2) - (a + 3)) * d * d + 1,
               Where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0));
}

Value Clamped(Value x, double low, double high) {
  return Where(x < low, low, Where(x > high, high, x));
}

// One axis of a Resize.
class Stretch {
 public:
  // The scale is kept as `numerator / denominator`, so that integer coordinates come out exact.
  Stretch(const Call& c, int64_t axis, int64_t count, double numerator, double denominator)
      : call_(c),
        axis_(axis),
        size_(c[0].shape()[axis]),
        count_(count),
        numerator_(numerator),
        denominator_(denominator) {}

  // `start` and `end` bound the region of interest, if there is one.
  Value Coordinates(Value start, Value end) const {
    const std::string mode =
        Choice(call_, "coordinate_transformation_mode",
               {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"});
    const Value at = Cast(Positions(*call_.builder, count_), DType::kFloat64);
    const auto unscaled = [&](Value v) { return v * denominator_ / numerator_; };
    const double steps = std::max<double>(count_ - 1, 1);
    if (mode == "asymmetric") return unscaled(at);
    if (mode == "align_corners") return at * (size_ - 1) / steps;
    if (mode == "tf_half_pixel_for_nn") return unscaled(at + 0.5);
    if (mode == "tf_crop_and_resize") {
      return (count_ > 1 ? at : at + 0.5) * (end - start) * (size_ - 1) / steps +
             start * (size_ - 1);
    }
    if (mode == "pytorch_half_pixel" && count_ == 1) return at;
    const double spare = size_ - count_ * denominator_ / numerator_;
    return unscaled(at + 0.5) - 0.5 + (mode == "half_pixel_symmetric" ? spare / 2 : 0);
  }

  Value Nearest(Value x, Value coordinates) const {
    const std::string mode =
        Choice(call_, "nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"});
    // Scales are float32, so a coordinate that is an integer at that precision is treated as one.
    Value at = Cast(coordinates, DType::kFloat32);
    if (mode.starts_with("round")) at = at + (mode == "round_prefer_ceil" ? 0.5 : -0.5);
    at = Unary(mode == "floor" || mode == "round_prefer_ceil" ? "Floor" : "Ceil", at);
    return Gather(x, Inside(at), axis_);
  }

  Value Interpolated(Value x, Value coordinates, bool is_cubic) const {
    const Attributes& a = call_.attributes;
    const double squeeze = a.Flag("antialias") ? std::min(numerator_ / denominator_, 1.0) : 1;
    const auto reach = static_cast<int64_t>(std::ceil((is_cubic ? 2 : 1) / squeeze));
    const Value offsets = Unsqueeze(Positions(*call_.builder, 2 * reach) - (reach - 1), {1});
    const Value taps = Floor(coordinates) + Cast(offsets, DType::kFloat64);
    const Value distance = Where(offsets > 0, taps - coordinates, coordinates - taps) * squeeze;
    Value weights = is_cubic ? CubicWeight(distance, a.Get("cubic_coeff_a", -0.75F))
                             : Where(distance <= 1, 1 - distance, 0);
    if (a.Flag("exclude_outside")) weights = Where((taps >= 0) & (taps < size_), weights, 0);
    const Value total = Sum(weights, {0}, /*keep_axes=*/true);
    weights = Cast(weights / Where(Equal(total, 0), 1, total), x.dtype());
    weights = Reshape(weights, Join(weights.shape(), Dims(x.rank() - axis_ - 1, 1)));
    return Sum(Gather(x, Inside(taps), axis_) * weights, {axis_}, /*keep_axes=*/false);
  }

 private:
  Value Inside(Value at) const { return Cast(Clamped(at, 0, size_ - 1), DType::kInt64); }

  const Call& call_;
  int64_t axis_, size_, count_;
  double numerator_, denominator_;
};

// For each of the axes that a Resize changes: the new size, and the scale as a fraction.
struct Target {
  int64_t count;
  double numerator, denominator;
};

std::vector<Target> ResizeTargets(const Call& c, const Dims& sizes) {
  const Dims listed = {std::ssize(sizes)};
  std::vector<Target> targets;
  const auto rounded = [](double count) {
    ORTT_CHECK(count >= 0 && count < 0x1p56, "a scale is out of range");
    return static_cast<int64_t>(count);
  };
  if (!c[3] || Product(c[3].shape()) == 0) {
    CheckShape("scales", c[2], listed);
    for (int64_t i = 0; i < std::ssize(sizes); ++i) {
      const double scale = KnownScalar(Slice(c[2], 0, i, i + 1)).value_or(0);
      ORTT_CHECK(scale > 0, "scales must be positive");
      targets.push_back({rounded(static_cast<float>(scale * sizes[i])), scale, 1});
    }
    return targets;
  }
  CheckShape("sizes", c[3], listed);
  for (size_t i = 0; i < sizes.size(); ++i) {
    const int64_t count = c[3].integers()[i];
    targets.push_back({rounded(count), static_cast<double>(count), static_cast<double>(sizes[i])});
  }
  const std::string policy =
      Choice(c, "keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  if (policy == "stretch" || targets.empty()) return targets;
  const auto [least, most] =
      std::ranges::minmax(targets, {}, [](const Target& t) { return t.numerator / t.denominator; });
  for (size_t i = 0; i < sizes.size(); ++i) {
    targets[i] = policy == "not_larger" ? least : most;
    targets[i].count = rounded(targets[i].numerator * sizes[i] / targets[i].denominator + 0.5);
  }
  return targets;
}

Values Resize(const Call& c) {
  const std::string mode = Choice(c, "mode", {"nearest", "linear", "cubic"});
  const bool crops =
      c.attributes.Text("coordinate_transformation_mode", "") == "tf_crop_and_resize";
  Dims axes = c.attributes.Get("axes", Iota(c[0].rank()));
  for (int64_t& axis : axes) axis = NormalizeAxis(axis, c[0].rank());
  const int64_t count = std::ssize(axes);
  if (crops) CheckShape("roi", c[1], {2 * count});
  const auto bound = [&](int64_t i) {
    return crops ? Cast(Slice(c[1], 0, i, i + 1), DType::kFloat64) : Value();
  };
  const std::vector<Target> targets = ResizeTargets(c, Permute(c[0].shape(), axes));
  Value x = mode == "nearest" || IsFloat(c[0].dtype()) ? c[0] : Cast(c[0], DType::kFloat64);
  Value outside = c.builder->Scalar(DType::kBool, 0);
  for (int64_t i = count; i-- > 0;) {
    const auto [size, numerator, denominator] = targets[i];
    const int64_t old_size = x.shape()[axes[i]];
    if (!crops && size == old_size && numerator == denominator) continue;
    if (size == 0) {
      x = Slice(x, axes[i], 0, 0);
      continue;
    }
    ORTT_CHECK(old_size > 0, "axis {} is empty, so it cannot grow", axes[i]);
    const Stretch stretch(c, axes[i], size, numerator, denominator);
    const Value at = stretch.Coordinates(bound(i), bound(count + i));
    x = mode == "nearest" ? stretch.Nearest(x, at) : stretch.Interpolated(x, at, mode == "cubic");
    if (crops) outside = outside | Along(axes[i], (at < 0) | (at > old_size - 1), x);
  }
  if (crops) x = Where(outside, c.attributes.Get("extrapolation_value", 0.F), x);
  if (x.dtype() == c[0].dtype()) return {x};
  return Visit(c[0].dtype(), [&]<typename T>(T) -> Values {
    using Limits = std::numeric_limits<T>;
    return {Cast(Clamped(Unary("Round", x), Limits::lowest(), static_cast<double>(Limits::max())),
                 c[0].dtype())};
  });
}

// A pixel that contributes to each sample, and by how much.
struct Tap {
  Value index, weight;
};
using Taps = std::vector<Tap>;

// The pixels around each coordinate of an axis of `size`, with those outside it as `padding` says.
Taps AxisTaps(Value at, int64_t size, const std::string& mode, const std::string& padding,
              bool aligns_corners = false) {
  ORTT_CHECK(size > 0, "the image is empty");
  const Value base = mode == "nearest" ? Unary("Round", at) : Floor(at);
  const int reach = mode == "cubic" ? 2 : 1;
  Taps taps;
  for (int offset = 1 - reach; offset <= (mode == "nearest" ? 0 : reach); ++offset) {
    const Value pixel = base + offset;
    const Value distance = offset > 0 ? pixel - at : at - pixel;
    Value weight = mode == "cubic" ? CubicWeight(distance, -0.75) : 1 - distance;
    if (mode == "nearest") weight = ScalarLike(at, 1);
    if (padding == "zeros") weight = Where((pixel >= 0) & (pixel < size), weight, 0);
    const Value index = Cast(Clamped(pixel, -0x1p40, 0x1p40), DType::kInt64);
    taps.push_back({padding == "reflection" ? Mirrored(index, size, !aligns_corners)
                                            : Min(Max(index, 0), size - 1),
                    weight});
  }
  return taps;
}

// The weighted pixels of each sample, with the channels last. `images` is [batch, channels,
// space...], and `image` says which of them each sample reads.
Values Contributions(Value images, Value image, const std::vector<Taps>& axes) {
  const Dims shape = images.shape();
  Taps taps = {{image, ScalarLike(images, 1)}};
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    for (const Tap& outer : std::exchange(taps, {})) {
      for (const Tap& inner : axes[axis]) {
        taps.push_back({outer.index * shape[axis + 2] + inner.index,
                        outer.weight * Cast(inner.weight, images.dtype())});
      }
    }
  }
  const Value pixels =
      Reshape(MoveAxis(images, 1, -1), {shape[0] * Product(SubDims(shape, 2)), shape[1]});
  Values parts;
  for (const Tap& tap : taps) {
    parts.push_back(Gather(pixels, tap.index, 0) * Unsqueeze(tap.weight, {-1}));
  }
  return parts;
}

Values GridSample(const Call& c) {
  const Dims shape = c[0].shape();
  const int64_t rank = c[0].rank() - 2;
  ORTT_CHECK(rank > 0 && rank <= 4 && c[1].rank() == rank + 2 && c[1].shape().back() == rank &&
                 c[1].shape()[0] == shape[0],
             "the grid must be [batch, space..., spatial rank], with one to four spatial axes");
  const std::string mode = Choice(c, "mode", {"linear", "nearest", "cubic"});
  const std::string padding = Choice(c, "padding_mode", {"zeros", "border", "reflection"});
  const bool aligns = c.attributes.Flag("align_corners");
  std::vector<Taps> axes;
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t size = shape[axis + 2];
    const Value unit = Gather(c[1], c.builder->Integer(rank - 1 - axis), -1) + 1;
    axes.push_back(AxisTaps(aligns ? unit / 2 * (size - 1) : (unit * size - 1) / 2, size, mode,
                            padding, aligns));
  }
  const Value images = IsFloat(c[0].dtype()) ? c[0] : Cast(c[0], DType::kFloat64);
  const Value image = Along(0, Positions(*c.builder, shape[0]), axes[0][0].index);
  return {Cast(MoveAxis(Op("Sum", Contributions(images, image, axes)), -1, 1), c[0].dtype())};
}

Values AffineGrid(const Call& c) {
  const Dims size = c[1].integers();
  const int64_t rank = std::ssize(size) - 2;
  ORTT_CHECK(rank == 2 || rank == 3, "the size must have four or five numbers");
  CheckShape("theta", c[0], {size[0], rank, rank + 1});
  const auto column = [&](int64_t index) {
    return Reshape(Slice(c[0], 2, index, index + 1),
                   Join(Join(Dims{size[0]}, Dims(rank, 1)), Dims{rank}));
  };
  Value grid = column(rank);
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t count = Product(Dims{size[axis + 2]});
    const Value at = Cast(Positions(*c.builder, count), c[0].dtype()) * 2;
    const Value unit =
        c.attributes.Flag("align_corners") ? at / std::max<double>(count - 1, 1) : (at + 1) / count;
    grid = grid + Along(axis + 1, unit - 1, grid) * column(rank - 1 - axis);
  }
  return {grid};
}

// The regions of a RoiAlign along one axis, each value as [regions, 1].
struct Regions {
  Regions(const Call& c, int64_t axis)
      : bins(c.attributes.Int(axis == 0 ? "output_height" : "output_width", 1)) {
    ORTT_CHECK(bins > 0, "the output's sizes must be positive");
    const bool is_centred = Choice(c, "coordinate_transformation_mode",
                                   {"half_pixel", "output_half_pixel"}) == "half_pixel";
    const auto corner = [&](int64_t index) {
      return Slice(c[1], 1, index, index + 1) * c.attributes.Get("spatial_scale", 1.F) -
             (is_centred ? 0.5 : 0);
    };
    start = corner(1 - axis);
    const Value extent = corner(3 - axis) - start;
    bin_size = (is_centred ? extent : Max(extent, 1)) / bins;
    const int64_t ratio = c.attributes.Int("sampling_ratio", 0);
    samples = ratio > 0 ? ScalarLike(start, ratio) : Max(Unary("Ceil", Detach(bin_size)), 0);
  }

  int64_t bins;
  Value start, bin_size, samples;
};

// The number of samples in a bin depends on the data, so the maximum is computed first.
Values RoiAlign(const Call& c) {
  Values most;
  for (const int64_t axis : {0, 1}) {
    const Value samples = Flat(Cast(Regions(c, axis).samples, DType::kInt64));
    most.push_back(Unary("ReduceMax", Concat({samples, c.builder->Integers({1})}, 0)));
  }
  return {Op("ortt::RoiSamples", {c[0], c[1], c[2], Concat(most, 0)}, c.attributes)};
}

// The samples are [regions, rows, samples of a row, columns, samples of a column, channels].
Values RoiSamples(const Call& c) {
  const Dims most = c[3].integers();
  ORTT_CHECK(c[0].rank() == 4 && c[2].rank() == 1 && most.size() == 2, "an input has a wrong rank");
  const int64_t regions = c[2].shape()[0];
  CheckShape("rois", c[1], {regions, 4});
  std::vector<Taps> axes;
  Value taken = c.builder->Scalar(DType::kBool, 1);
  Value count = ScalarLike(c[0], 1);
  for (const int64_t axis : {0, 1}) {
    const Regions r(c, axis);
    const auto each = [](Value v) { return Reshape(v, {Product(v.shape()), 1, 1, 1, 1}); };
    const auto steps = [&](int64_t n, int64_t place) {
      return Along(2 * axis + place, Cast(Positions(*c.builder, n), c[1].dtype()), each(r.start));
    };
    const Value samples = each(r.samples);
    const Value sample = steps(most[axis], 2);
    const Value at =
        each(r.start) + (steps(r.bins, 1) + (sample + 0.5) / Max(samples, 1)) * each(r.bin_size);
    const int64_t size = c[0].shape()[axis + 2];
    axes.push_back(AxisTaps(Clamped(at, 0, size - 1), size, "linear", "border"));
    for (Tap& tap : axes.back()) tap.weight = Where((at < -1) | (at > size), 0, tap.weight);
    taken = taken & (sample < samples);
    count = count * samples;
  }
  const Value image = Gather(Positions(*c.builder, c[0].shape()[0]), c[2], 0);
  const Values parts = Contributions(c[0], Reshape(image, {regions, 1, 1, 1, 1}), axes);
  taken = Unsqueeze(taken, {-1});
  count = Unsqueeze(count, {-1});
  const Value over_samples = c.builder->Integers({2, 4});
  const Value pooled =
      Choice(c, "mode", {"avg", "max"}) == "avg"
          ? Reduce("ReduceSum", Where(taken, Op("Sum", parts), 0), over_samples) / Max(count, 1)
          : Where(count > 0,
                  Reduce("ReduceMax", Where(taken, Op("Max", parts), -INFINITY), over_samples), 0);
  return {MoveAxis(Op("Squeeze", {pooled, over_samples}), -1, 1)};
}

// Samples each window at its offsets, as [batch * offset groups, kernel, pixels, channels], and
// then convolves with a kernel of one element.
Values DeformConv(const Call& c) {
  const Dims w = c[1].shape();
  const Window window(c.attributes, c[0].shape(), SubDims(w, 2));
  const int64_t rank = std::ssize(window.input);
  const int64_t groups = c.attributes.Int("offset_group", 1);
  ORTT_CHECK(groups > 0 && window.channels % groups == 0 && rank <= 4,
             "offset_group must divide the channels, with at most four spatial axes");
  const int64_t kernel = Product(window.kernel);
  const int64_t pixels = Product(window.output);
  const int64_t images = Product(Dims{window.batch, groups});
  CheckShape("the offsets", c[2], window.OutputShape(Product(Dims{groups, kernel, rank})));
  const Value offsets = Reshape(c[2], {images, kernel, rank, pixels});
  std::vector<Taps> axes;
  for (int64_t axis = 0; axis < rank; ++axis) {
    const auto place = [&](const Dims& sizes) {
      const Value flat = Positions(*c.builder, Product(sizes));
      return Binary("Mod", flat / Product(SubDims(sizes, axis + 1)), sizes[axis]);
    };
    const Value regular = Unsqueeze(place(window.kernel), {1}) * window.dilations[axis] +
                          place(window.output) * window.strides[axis] - window.pads_before[axis];
    const Value at = Cast(regular, c[2].dtype()) + Gather(offsets, c.builder->Integer(axis), 2);
    axes.push_back(AxisTaps(at, window.input[axis], "linear", "zeros"));
  }
  const Value x = Reshape(c[0], Join(Dims{images, window.channels / groups}, window.input));
  Value samples =
      Op("Sum", Contributions(x, Reshape(Positions(*c.builder, images), {images, 1, 1}), axes));
  if (c[4]) samples = samples * Reshape(c[4], {images, kernel, pixels, 1});
  const Value columns =
      Reshape(MoveAxis(samples, -1, 1), {window.batch, window.channels * kernel, pixels});
  const Value y = Op("Conv", {columns, Reshape(c[1], {w[0], w[1] * kernel, 1}), c[3]},
                     {{"group", c.attributes.Int("group", 1)}});
  return {Reshape(y, window.OutputShape(w[0]))};
}

}  // namespace

void DefineSampling(Registry& registry) {
  registry.Add(Composite("Resize", Resize, {2, 3}));
  registry.Edit("Resize").portable_gradient = [](const Call& c, Value dy, int64_t input) {
    const bool only_copies =
        c.attributes.Text("mode", "nearest") == "nearest" &&
        c.attributes.Text("coordinate_transformation_mode", "") != "tf_crop_and_resize";
    return only_copies ? GradientOfCopies(c, dy, input) : Value();
  };
  registry.Add(Composite("GridSample", GridSample));
  registry.Add(LinearComposite("AffineGrid", AffineGrid, {1}));
  registry.Add(Expansion("RoiAlign", RoiAlign));
  registry.Add(Composite("ortt::RoiSamples", RoiSamples, {3}));
  registry.Add(Composite("DeformConv", DeformConv));
}

}  // namespace ortt
