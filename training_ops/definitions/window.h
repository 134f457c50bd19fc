// The geometry that convolution and pooling share.
#pragma once

#include "core/graph/builder.h"

namespace ortt {

// A kernel that slides over [batch, channels, space...]. Each list has an entry per spatial axis.
struct Window {
  // Checks the attributes against the shapes.
  Window(const Attributes& attributes, const Dims& input_shape, Dims kernel_shape);

  // With the kernel's shape from the attribute of that name.
  Window(const Attributes& attributes, const Dims& input_shape)
      : Window(attributes, input_shape, attributes.Get<Dims>("kernel_shape")) {}

  Dims OutputShape(int64_t output_channels) const {
    return Join(Dims{batch, output_channels}, output);
  }

  // How many input elements one window spans.
  int64_t Extent(size_t axis) const { return (kernel[axis] - 1) * dilations[axis] + 1; }

  int64_t batch = 0;
  int64_t channels = 0;
  Dims input, output, kernel, strides, dilations, pads_before, pads_after;
};

// The same geometry as values of the graph, for portable forms, which see no shapes.
struct SymbolicWindow {
  SymbolicWindow(const Call& c, Value x_shape, Value kernel_shape, Value y_shape);

  // With `sign` 1, pads or crops `x` from the input's size to the windows' span. -1 does the
  // reverse.
  Value Fitted(Value x, int sign) const;

  Value input, span, before;
  Attributes steps;  // The strides and dilations.
};

// The three tensors of a convolution, from a call of Conv or of either of its gradients.
struct Convolution {
  explicit Convolution(const Call& call);

  bool IsDepthwise() const { return groups > 1 && groups == x[1] && groups == y[1]; }

  Dims x, w;
  int64_t groups;
  Window window;
  Dims y;
};

}  // namespace ortt
