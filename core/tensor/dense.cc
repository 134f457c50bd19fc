#include "core/tensor/dense.h"

#include <cmath>
#include <cstring>
#include <limits>

namespace ortt {
namespace {

// long double holds every element of every type exactly.
template <typename To>
To Narrowed(long double x, DType dtype) {
  const auto fail = [&] {
    Fail("the value {} does not fit in {}", static_cast<double>(x), Name(dtype));
  };
  if constexpr (std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    if (!(x >= Limits::min() && x <= Limits::max()) || x != std::floor(x)) fail();
    return static_cast<To>(x);
  } else {
    const auto rounded = static_cast<To>(static_cast<double>(x));
    if (std::isfinite(x) && !std::isfinite(static_cast<double>(rounded))) fail();
    return rounded;
  }
}

}  // namespace

Tensor CopyOf(const Tensor& tensor) {
  const Layout& layout = tensor.layout();
  if (layout.IsRowMajor()) return TensorOfBytes(layout.dtype, layout.shape, BytesOf(tensor));
  return TensorOfBytes(layout.dtype, layout.shape, tensor.ToBytes());
}

Tensor RowMajor(const Tensor& tensor) {
  return tensor.layout().IsRowMajor() ? tensor : CopyOf(tensor);
}

Tensor ZerosOf(DType dtype, const Dims& shape) {
  Tensor tensor = Tensor::Empty(dtype, shape);
  std::memset(tensor.data(), 0, tensor.layout().bytes());
  return tensor;
}

Tensor TensorOfBytes(DType dtype, const Dims& shape, std::string_view bytes) {
  ORTT_CHECK(std::ssize(bytes) == Product(shape) * SizeOf(dtype), "{} bytes cannot be a {} tensor",
             bytes.size(), ToString(dtype, shape));
  Tensor tensor = Tensor::Empty(dtype, shape);
  if (dtype == DType::kBool) {
    std::copy(bytes.begin(), bytes.end(), tensor.data<bool>());
  } else {
    bytes.copy(tensor.data<char>(), bytes.size());
  }
  return tensor;
}

std::string_view BytesOf(const Tensor& tensor) {
  return {tensor.data<char>(), static_cast<size_t>(tensor.layout().bytes())};
}

Tensor Converted(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  const Tensor source = RowMajor(tensor);
  const auto read = Visit(source.dtype(), []<typename From>(From) {
    return +[](const void* data, int64_t index) -> long double {
      return +static_cast<const From*>(data)[index];
    };
  });
  Tensor result = Tensor::Empty(dtype, source.shape());
  Visit(dtype, [&]<typename To>(To) {
    for (int64_t index = 0, count = source.count(); index < count; ++index) {
      result.data<To>()[index] = Narrowed<To>(read(source.data(), index), dtype);
    }
  });
  return result;
}

}  // namespace ortt
