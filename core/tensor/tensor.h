// A strided view of shared memory. Copying a Tensor copies no elements.
#pragma once

#include <memory>
#include <vector>

#include "core/tensor/layout.h"

namespace ortt {

class DeviceMemory;

class Tensor {
 public:
  // The absent tensor: a gradient that does not exist.
  Tensor() = default;

  // `data` points at the first element, and keeps the block and its `memory` alive.
  Tensor(std::shared_ptr<const Layout> layout, std::shared_ptr<void> data,
         DeviceMemory* memory = nullptr)
      : layout_(std::move(layout)), data_(std::move(data)), memory_(memory) {}
  Tensor(Layout layout, std::shared_ptr<void> data, DeviceMemory* memory = nullptr)
      : Tensor(std::make_shared<const Layout>(std::move(layout)), std::move(data), memory) {}

  // A row-major tensor on the heap, with its elements unset.
  static Tensor Empty(DType dtype, const Dims& shape);
  static Tensor Scalar(DType dtype, double value);
  static Tensor Integer(int64_t value);
  static Tensor Integers(DimsView values);
  static Tensor Opaque(std::shared_ptr<void> object);

  explicit operator bool() const { return layout_ != nullptr; }

  const Layout& layout() const { return *layout_; }
  DType dtype() const { return layout_->dtype; }
  const Dims& shape() const { return layout_->shape; }
  int64_t count() const { return layout_->count(); }
  const std::shared_ptr<void>& storage() const { return data_; }
  DeviceMemory* memory() const { return memory_; }  // Null on the host.

  // The tensor itself if it is absent or already in `memory`, or else a copy with the same strides.
  Tensor In(DeviceMemory* memory) const;
  Tensor OnHost() const { return In(nullptr); }

  template <typename T = void>
  T* data() const {
    ORTT_CHECK(!memory_, "the host cannot read a tensor on a device");
    return static_cast<T*>(data_.get());
  }

  Tensor Viewed(const View& view) const;

  // The elements in row-major order. These are for small tensors, such as shapes, on any device.
  Dims ToIntegers() const;
  std::string ToBytes() const;
  double ToScalar() const;

  // Whether both are the same view of the same memory.
  bool operator==(const Tensor&) const = default;

 private:
  std::shared_ptr<const Layout> layout_;
  std::shared_ptr<void> data_;
  DeviceMemory* memory_ = nullptr;
};

using Tensors = std::vector<Tensor>;

}  // namespace ortt
