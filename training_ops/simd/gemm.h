// Matrix products on one thread, for operands that are already in cache, and the copies that bring
// them there. Unlike oneDNN's, they cost nothing to set up for a new shape.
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
  Strided At(int64_t row, int64_t column) const {
    return {Row(row) + column * column_stride, row_stride, column_stride};
  }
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

  // c[m, n] = a[m, k] * b[k, n], or += if `accumulate`. The rows of b and c are contiguous.
  void (*multiply)(ProductSize size, Strided<const T> a, Strided<const T> b, Strided<T> c,
                   bool accumulate);

  // Either the rows or the columns of `from` are contiguous.
  void (*copy)(Strided<const T> from, int64_t rows, int64_t columns, Strided<T> to);
};

}  // namespace ortt::cpu
