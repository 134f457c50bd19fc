// A strided view of shared memory. Copying a Tensor copies no elements.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/tensor/layout.h"

namespace ortt {

class Tensor {
 public:
  // The absent tensor: a gradient that does not exist.
  Tensor() = default;

  // `data` points at the first element, and keeps the memory alive.
  Tensor(std::shared_ptr<const Layout> layout, std::shared_ptr<void> data)
      : layout_(std::move(layout)), data_(std::move(data)) {}
  Tensor(Layout layout, std::shared_ptr<void> data)
      : Tensor(std::make_shared<const Layout>(std::move(layout)), std::move(data)) {}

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

  template <typename T = void>
  T* data() const {
    return static_cast<T*>(data_.get());
  }

  Tensor Viewed(const View& view) const;

  // The elements in row-major order. These are for small tensors, such as shapes.
  Dims ToIntegers() const;
  std::string ToBytes() const;
  double ToScalar() const;

  // Whether both are the same view of the same memory.
  bool operator==(const Tensor&) const = default;

 private:
  std::shared_ptr<const Layout> layout_;
  std::shared_ptr<void> data_;
};

using Tensors = std::vector<Tensor>;

}  // namespace ortt
