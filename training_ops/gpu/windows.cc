// Kernels that visit the windows of channels-last images: depthwise convolution, max pooling, and
// the patches over which every other convolution is a product. Adjacent threads take adjacent
// channels.
#include "training_ops/common/layouts.h"
#include "training_ops/definitions/window.h"
#include "training_ops/gpu/kernels.h"
#include "training_ops/gpu/reduction.h"

namespace ortt::gpu {
namespace {

// Generates the index arithmetic for a window. The kernel must define `pixel`, an index over all
// the pixels of the batch. The generated code runs a body for each `tap` (a position in the window)
// that does not fall on padding. There, `other` is the matching pixel: in the input if `pixel` is
// in the output, and the other way round.
class Taps {
 public:
  enum class From { kOutput, kInput };

  Taps(Launch& launch, const Window& window, From from) : rank_(window.kernel.size()), from_(from) {
    const bool is_forward = from == From::kOutput;
    launch.Divisor("channels", window.channels).Divisor("taps", Product(window.kernel));
    for (size_t axis = 0; axis < rank_; ++axis) {
      const auto size = [&](const char* name, const Dims& sizes) {
        launch.Size(Format("{}{}", name, axis), sizes[axis]);
      };
      launch.Divisor(Format("own_size{}", axis), (is_forward ? window.output : window.input)[axis]);
      launch.Divisor(Format("extent{}", axis), window.kernel[axis]);
      size("other_size", is_forward ? window.input : window.output);
      size("stride", window.strides);
      size("dilation", window.dilations);
      size("pad", window.pads_before);
    }
  }

  std::string ForEach(const std::string& body) const {
    std::string code = Coordinates("pixel", "image", "p", "own_size");
    for (size_t axis = 0; axis < rank_; ++axis) {
      code += Format("for (I t{0} = 0; t{0} < extent{0}; ++t{0})\n", axis) + Meet(axis);
    }
    std::string tap = "0";
    for (size_t axis = 0; axis < rank_; ++axis) tap = Format("({0}) * extent{1} + t{1}", tap, axis);
    return code + Format("const I tap = {};\n", tap) + Innermost(body);
  }

  // Runs the body for a single `tap`, which the kernel must have defined.
  std::string ForOne(const std::string& body) const {
    std::string code = Coordinates("pixel", "image", "p", "own_size") +
                       Coordinates("tap", "beyond", "t", "extent");
    for (size_t axis = 0; axis < rank_; ++axis) code += Meet(axis);
    return code + Innermost(body);
  }

 private:
  std::string Coordinates(const char* index, const char* rest, const char* name,
                          const char* size) const {
    std::string code = Format("I {} = {};\n", rest, index);
    for (size_t axis = rank_; axis-- > 0;) {
      code += Format("const I {0}{1} = REMAINDER({2}, {3}{1});\n{2} = DIVIDE({2}, {3}{1});\n", name,
                     axis, rest, size);
    }
    return code;
  }

  // Finds the other image's coordinate along one axis, and checks it. Leaves two braces open.
  std::string Meet(size_t axis) const {
    if (from_ == From::kOutput) {
      return Format(
          "{{ const I o{0} = p{0} * stride{0} - pad{0} + t{0} * dilation{0};\nif (o{0} >= 0 && "
          "o{0} < other_size{0}) {{\n",
          axis);
    }
    return Format(
        "{{ const I s{0} = p{0} + pad{0} - t{0} * dilation{0}, o{0} = s{0} / stride{0};\n"
        "if (s{0} >= 0 && o{0} * stride{0} == s{0} && o{0} < other_size{0}) {{\n",
        axis);
  }

  std::string Innermost(const std::string& body) const {
    std::string other = "image";
    for (size_t axis = 0; axis < rank_; ++axis)
      other = Format("({0}) * other_size{1} + o{1}", other, axis);
    return Format("const I other = {};\n{}\n{}\n", other, body, std::string(2 * rank_, '}'));
  }

  size_t rank_;
  From from_;
};

using enum Taps::From;

constexpr const char* kElement =
    "const I c = REMAINDER(i, channels), pixel = DIVIDE(i, channels);\n";

Operand InputImage(KernelContext& context, int index) {
  context.RequireOrder(index, ChannelsLast(context.input(index).rank()));
  return Operand::Input(context, index);
}

Operand OutputImage(KernelContext& context) {
  context.ChooseOrder(0, ChannelsLast(context.output(0).rank()));
  return Operand::Output(context, 0);
}

Launch Between(KernelCache& cache, const char* title, const Operand& x, const Operand& y) {
  return Launch(cache, title).Type("T", Working(x.layout.dtype)).Floats("x", x).Floats("y", y);
}

// Each element of the output image is the sum of `term` over its taps.
Kernel SumOverTaps(const KernelContext& context, Launch& launch, const Taps& taps,
                   const std::string& term) {
  return launch.ForEach(
      context.output(0).count(),
      Format("{}T sum = 0;\n{}SET(y, i, sum);", kElement, taps.ForEach("sum += " + term + ";")));
}

Kernel Unfold(KernelContext& context, KernelCache& cache) {
  Launch launch = Between(cache, "Unfold", InputImage(context, 0), Operand::Output(context, 0));
  const Taps taps(launch, {context.call().attributes, context.input(0).shape}, kOutput);
  return launch.ForEach(context.output(0).count(),
                        Format(R"(
    const I tap = REMAINDER(i, taps), patch = DIVIDE(i, taps);
    const I c = REMAINDER(patch, channels), pixel = DIVIDE(patch, channels);
    T value = 0;
    {}SET(y, i, value);)",
                               taps.ForOne("value = GET(x, other * channels + c);")));
}

Kernel Fold(KernelContext& context, KernelCache& cache) {
  Launch launch = Between(cache, "Fold", Operand::RowMajor(context, 0), OutputImage(context));
  const Taps taps(launch, {context.call().attributes, context.output(0).shape}, kInput);
  return SumOverTaps(context, launch, taps, "GET(x, (other * channels + c) * taps + tap)");
}

// Returns code that defines `best`, the window's maximum, and `winner`, its tap. A tie goes to the
// first tap, and a NaN beats any number.
std::string FindLargest(const Taps& taps) {
  return std::string(kElement) + "T best = -ENDLESS;\nI winner = -1;\n" + taps.ForEach(R"(
    const T value = GET(x, other * channels + c);
    if (winner < 0 || value > best || value != value) best = value, winner = tap;)");
}

Kernel MaxPool(KernelContext& context, KernelCache& cache) {
  Launch launch = Between(cache, "MaxPool", InputImage(context, 0), OutputImage(context));
  const Taps taps(launch, {context.call().attributes, context.input(0).shape}, kOutput);
  return launch.ForEach(context.output(0).count(), FindLargest(taps) + "SET(y, i, best);");
}

Kernel MaxPoolGrad(KernelContext& context, KernelCache& cache) {
  const Window window(context.call().attributes, context.input(1).shape);
  const Operand winners = Operand::Scratch(context, DType::kInt32, context.input(0).count());
  Launch search = Between(cache, "MaxPoolWinners", InputImage(context, 1), winners);
  const std::string find = FindLargest(Taps(search, window, kOutput));
  Launch gather = Between(cache, "MaxPoolGrad", InputImage(context, 0), OutputImage(context))
                      .Pointer("winners", winners);
  return InSequence(
      {search.ForEach(winners.layout.count(), find + "y[i] = (i32)winner;"),
       SumOverTaps(context, gather, Taps(gather, window, kInput),
                   "winners[other * channels + c] == tap ? GET(x, other * channels + c) : 0")});
}

// Serves the forward pass and the input's gradient, which is the same sum over the transposed taps.
Kernel Depthwise(KernelContext& context, KernelCache& cache) {
  const Convolution conv(context.call());
  Launch launch = Between(cache, "Depthwise", InputImage(context, 0), OutputImage(context));
  context.RequireOrder(1, ChannelsInnermost(std::ssize(conv.w)));
  const Taps taps(launch.Floats("w", Operand::Input(context, 1)), conv.window,
                  context.call().op == "Conv" ? kOutput : kInput);
  return SumOverTaps(context, launch, taps,
                     "GET(x, other * channels + c) * GET(w, tap * channels + c)");
}

Kernel DepthwiseWeightGradient(KernelContext& context, KernelCache& cache) {
  const Convolution conv(context.call());
  context.ChooseOrder(0, ChannelsInnermost(std::ssize(conv.w)));
  Launch launch(cache, "DepthwiseWeights");
  launch.Type("T", Working(context.input(0).dtype))
      .Floats("dy", InputImage(context, 0))
      .Floats("x", InputImage(context, 1));
  const Taps taps(launch, conv.window, kOutput);
  return Reduce(
      context, launch,
      {
          .result_count = Product(conv.w),
          .term_count = Product(conv.y) / conv.groups,
          .for_result = "const I c = k % channels, tap = k / channels;",
          .for_term =
              "const I pixel = r;\nT product = 0;\n" +
              taps.ForOne(
                  "product = GET(dy, pixel * channels + c) * GET(x, other * channels + c);"),
          .op = "Add",
          .term = "product",
          .results = Operand::Output(context, 0),
      });
}

bool TakesDepthwise(const Call& call, const Capabilities&) {
  const Convolution conv(call);
  return IsFloat(call[0].dtype()) && conv.IsDepthwise() && Product(conv.x) > 0 &&
         Product(conv.y) > 0;
}

}  // namespace

void AddWindowKernels(KernelTable& table) {
  table["ortt::Unfold"] = {Unfold, OfFloats, /*takes_halves=*/true};
  table["ortt::Fold"] = {Fold, OfFloats, /*takes_halves=*/true};
  table["MaxPool"] = {MaxPool, OfFloats, /*takes_halves=*/true};
  table["ortt::MaxPoolGrad"] = {MaxPoolGrad, OfFloats, /*takes_halves=*/true};
  table["Conv"] = table["ortt::ConvGradInput"] = {Depthwise, TakesDepthwise, /*takes_halves=*/true};
  table["ortt::ConvGradWeight"] = {DepthwiseWeightGradient, TakesDepthwise, /*takes_halves=*/true};
}

}  // namespace ortt::gpu
