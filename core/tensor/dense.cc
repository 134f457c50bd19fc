#include "core/tensor/dense.h"

#include <cmath>
#include <cstring>
#include <limits>

namespace ortt {
namespace {

// long double holds every element of every type exactly.
using Reader = long double (*)(const void* data, int64_t index);

template <DType kHalf>
long double ReadHalf(const void* data, int64_t index) {
  return FromHalf(kHalf, static_cast<const uint16_t*>(data)[index]);
}

Reader ReaderOf(DType dtype) {
  if (dtype == DType::kFloat16) return ReadHalf<DType::kFloat16>;
  if (dtype == DType::kBFloat16) return ReadHalf<DType::kBFloat16>;
  return Visit(dtype, []<typename T>(T) -> Reader {
    return [](const void* data, int64_t index) -> long double {
      return +static_cast<const T*>(data)[index];
    };
  });
}

[[noreturn]] void FailToFit(long double x, DType dtype) {
  Fail("the value {} does not fit in {}", static_cast<double>(x), Name(dtype));
}

template <typename To>
To Narrowed(long double x, DType dtype) {
  if constexpr (std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    if (!(x >= Limits::min() && x <= Limits::max()) || x != std::floor(x)) FailToFit(x, dtype);
    return static_cast<To>(x);
  } else {
    const auto rounded = static_cast<To>(static_cast<double>(x));
    if (std::isfinite(x) && !std::isfinite(static_cast<double>(rounded))) FailToFit(x, dtype);
    return rounded;
  }
}

}  // namespace

Tensor CopyOf(const Tensor& tensor) {
  if (tensor.memory()) return RowMajor(tensor.OnHost());
  const Layout& layout = tensor.layout();
  if (layout.IsRowMajor()) return TensorOfBytes(layout.dtype, layout.shape, BytesOf(tensor));
  return TensorOfBytes(layout.dtype, layout.shape, tensor.ToBytes());
}

Tensor RowMajor(const Tensor& tensor) {
  return !tensor.memory() && tensor.layout().IsRowMajor() ? tensor : CopyOf(tensor);
}

NamedTensors OnHost(NamedTensors tensors) {
  for (auto& [name, tensor] : tensors) tensor = tensor.OnHost();
  return tensors;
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
  const Reader read = ReaderOf(source.dtype());
  Tensor result = Tensor::Empty(dtype, source.shape());
  const int64_t count = source.count();
  for (int64_t index = 0; IsHalf(dtype) && index < count; ++index) {
    const long double x = read(source.data(), index);
    const uint16_t bits = result.data<uint16_t>()[index] = ToHalf(dtype, static_cast<double>(x));
    if (std::isfinite(x) && !std::isfinite(FromHalf(dtype, bits))) FailToFit(x, dtype);
  }
  if (IsHalf(dtype)) return result;
  Visit(dtype, [&]<typename To>(To) {
    for (int64_t index = 0; index < count; ++index) {
      result.data<To>()[index] = Narrowed<To>(read(source.data(), index), dtype);
    }
  });
  return result;
}

int64_t FindElement(const Tensor& tensor, bool (*test)(double)) {
  const Tensor source = RowMajor(tensor);
  const Reader read = ReaderOf(source.dtype());
  const bool is_float = source.dtype() == DType::kFloat32;  // The common case, made faster.
  for (int64_t index = 0, count = source.count(); index < count; ++index) {
    if (test(is_float ? source.data<float>()[index]
                      : static_cast<double>(read(source.data(), index))))
      return index;
  }
  return -1;
}

bool IsFinite(const Tensor& tensor) {
  return FindElement(tensor, [](double x) { return !std::isfinite(x); }) < 0;
}

DType DTypeNamed(std::string_view name) {
  for (auto number = static_cast<int>(DType::kBFloat16); number > 0; --number) {
    const auto dtype = static_cast<DType>(number);
    if (SizeOf(dtype) > 0 && Name(dtype) == name) return dtype;
  }
  Fail<ErrorKind::kUnsupported>("elements of type {} are not supported", name);
}

}  // namespace ortt
