#include "training_ops/definitions/window.h"

#include <algorithm>
#include "training_ops/definitions/formulas.h"

namespace ortt {
namespace {

Dims Bounded(const char* name, Dims values, size_t count, int64_t lowest) {
  const bool fits = std::ranges::all_of(
      values, [&](int64_t value) { return value >= lowest && value <= INT32_MAX; });
  ORTT_CHECK(values.size() == count && fits, "{} must be {} numbers from {} up, but is {}", name,
             count, lowest, ToString(values));
  return values;
}

}  // namespace

Window::Window(const Attributes& attributes, const Dims& input_shape, Dims kernel_shape)
    : input(SubDims(input_shape, 2)) {
  const size_t rank = input.size();
  ORTT_CHECK(rank > 0, "the input needs a batch, channels and at least one more axis");
  for (const int64_t size : input_shape) Product(Dims{size});  // Validates untrusted sizes.
  batch = input_shape[0];
  channels = input_shape[1];
  kernel = Bounded("the kernel's shape", std::move(kernel_shape), rank, 1);
  strides = Bounded("strides", attributes.Get("strides", Dims(rank, 1)), rank, 1);
  dilations = Bounded("dilations", attributes.Get("dilations", Dims(rank, 1)), rank, 1);
  const Dims pads = Bounded("pads", attributes.Get("pads", Dims(2 * rank, 0)), 2 * rank, 0);
  const std::string auto_pad = attributes.Text("auto_pad", "NOTSET");
  ORTT_CHECK(auto_pad.empty() || auto_pad == "NOTSET" || auto_pad == "VALID" ||
                 auto_pad == "SAME_UPPER" || auto_pad == "SAME_LOWER",
             "auto_pad cannot be '{}'", auto_pad);
  for (size_t axis = 0; axis < rank; ++axis) {
    const int64_t stride = strides[axis];
    const int64_t extent = Extent(axis);
    int64_t before = pads[axis];
    int64_t after = pads[rank + axis];
    if (auto_pad.starts_with("SAME")) {
      const int64_t needed = RoundUp(input[axis], stride) - stride + extent - input[axis];
      const int64_t total = std::max<int64_t>(needed, 0);
      before = auto_pad == "SAME_UPPER" ? total / 2 : total - total / 2;
      after = total - before;
    }
    const bool rounds_up = attributes.Flag("ceil_mode");
    const int64_t room = input[axis] + before + after - extent + (rounds_up ? stride - 1 : 0);
    ORTT_CHECK(room >= 0, "the kernel {} is larger than the padded input {}", ToString(kernel),
               ToString(input));
    // Rounding up never adds a window that starts beyond the input.
    const bool overhangs = rounds_up && room / stride * stride >= input[axis] + before;
    output.push_back(room / stride + (overhangs ? 0 : 1));
    pads_before.push_back(before);
    pads_after.push_back(after);
  }
}

SymbolicWindow::SymbolicWindow(const Call& c, Value x_shape, Value kernel_shape, Value y_shape)
    : input(Slice(x_shape, 0, 2, INT64_MAX)) {
  const auto list = [&](const char* name, int64_t fallback) {
    return c.attributes.Has(name) ? c.builder->Integers(c.attributes.Get<Dims>(name))
                                  : input * 0 + fallback;
  };
  span = (Slice(y_shape, 0, 2, INT64_MAX) - 1) * list("strides", 1) +
         (kernel_shape - 1) * list("dilations", 1) + 1;
  const Dims pads = c.attributes.Get("pads", Dims());
  before = pads.empty() ? input * 0 : c.builder->Integers(SubDims(pads, 0, std::ssize(pads) / 2));
  if (const std::string mode = c.attributes.Text("auto_pad", ""); mode.starts_with("SAME")) {
    before = (Max(span - input, 0) + (mode == "SAME_UPPER" ? 0 : 1)) / 2;
  }
  for (const char* name : {"strides", "dilations"}) {
    if (c.attributes.Has(name)) steps.Set(name, c.attributes.Get<Dims>(name));
  }
}

Value SymbolicWindow::Fitted(Value x, int sign) const {
  const Value none = x.builder().Integers({0, 0});
  return Op("Pad", {x, Concat({none, before, none, span - input - before}, 0) * sign});
}

Convolution::Convolution(const Call& call)
    : x(call.op == "ortt::ConvGradInput" ? call[2].integers()
                                         : call[call.op == "Conv" ? 0 : 1].shape()),
      w(call.op == "ortt::ConvGradWeight" ? call[2].integers() : call[1].shape()),
      groups(call.attributes.Int("group", 1)),
      window(call.attributes, x, SubDims(w, 2)),
      y(window.OutputShape(w[0])) {
  ORTT_CHECK(groups > 0 && w[0] % groups == 0 && x[1] % groups == 0 && x[1] / groups == w[1],
             "weights of shape {} in {} groups do not fit an input with {} channels", ToString(w),
             groups, x[1]);
}

}  // namespace ortt
