// A matrix product on one thread, for operands that are already in cache. Unlike oneDNN's, it costs
// nothing to set up for a new shape.
#pragma once

#include <cstdint>

namespace ortt::cpu {

template <typename T>
struct Strided {
  T* data;
  int64_t row_stride;
  int64_t column_stride = 1;

  T* Row(int64_t row) const { return data + row * row_stride; }
  Strided From(int64_t row) const { return {Row(row), row_stride, column_stride}; }
  Strided<const T> Transposed() const { return {data, column_stride, row_stride}; }
  operator Strided<const T>() const {  // NOLINT(google-explicit-constructor)
    return {data, row_stride, column_stride};
  }
};

struct ProductSize {
  int64_t m, n, k;
};

template <typename T>
struct GemmLoops {
  static GemmLoops Find();

  // c[m, n] = a[m, k] * b[k, n], or += if `accumulate`. The columns of b and c are adjacent.
  void (*multiply)(ProductSize size, Strided<const T> a, Strided<const T> b, Strided<T> c,
                   bool accumulate);
};

}  // namespace ortt::cpu
