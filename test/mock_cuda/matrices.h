// The arithmetic behind the mock's cuBLAS and cuBLASLt.
#pragma once

#include <cublas_v2.h>

#include <bit>
#include <vector>

#include "test/mock_cuda/card.h"

namespace ortt::mock {

// A batch of column-major matrices. Sizes and indices are those after the optional transpose.
struct Matrices {
  size_t Index(int64_t batch, int64_t row, int64_t column) const {
    return batch * stride + (form == CUBLAS_OP_N ? row + column * pitch : column + row * pitch);
  }

  // Turns `data` into the host's view of it. False unless all the matrices are on the device.
  bool Reach(int batches) {
    const size_t size = type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2;
    data = Locked()->Reach(data, (Index(batches - 1, rows - 1, columns - 1) + 1) * size);
    return data && pitch >= (form == CUBLAS_OP_N ? rows : columns);
  }

  double At(size_t index) const {
    if (type == CUDA_R_64F) return static_cast<const double*>(data)[index];
    if (type == CUDA_R_32F) return static_cast<const float*>(data)[index];
    const uint32_t bits = static_cast<const uint16_t*>(data)[index];
    if (type == CUDA_R_16BF) return std::bit_cast<float>(bits << 16);
    return static_cast<const _Float16*>(data)[index];
  }

  void Set(size_t index, double value) const {
    void* const target = const_cast<void*>(data);
    const auto narrow = static_cast<float>(value);
    const auto bits = std::bit_cast<uint32_t>(narrow);
    if (type == CUDA_R_64F) static_cast<double*>(target)[index] = value;
    if (type == CUDA_R_32F) static_cast<float*>(target)[index] = narrow;
    if (type == CUDA_R_16F) static_cast<_Float16*>(target)[index] = static_cast<_Float16>(narrow);
    if (type == CUDA_R_16BF)
      static_cast<uint16_t*>(target)[index] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }

  const void* data;
  cudaDataType type;
  int rows = 1, columns = 1, pitch = 1;
  int64_t stride = 0;
  cublasOperation_t form = CUBLAS_OP_N;
};

// `bias` has an element for each row of `c`.
inline void Multiply(int batch, double alpha, bool is_tf32, const Matrices& a, const Matrices& b,
                     const Matrices& c, const Matrices* bias = nullptr) {
  const auto read = [&](const Matrices& side, int row, int column) -> double {
    const double value = side.At(side.Index(batch, row, column));
    if (!is_tf32) return value;
    return std::bit_cast<float>(std::bit_cast<uint32_t>(static_cast<float>(value)) & ~0x1FFFU);
  };
  std::vector<double> left, sums;
  for (int j = 0; j < a.columns; ++j) {
    for (int row = 0; row < a.rows; ++row) left.push_back(read(a, row, j));
  }
  for (int column = 0; column < c.columns; ++column) {
    sums.assign(c.rows, 0);
    for (int j = 0; j < a.columns; ++j) {
      const double right = read(b, j, column);
      for (int row = 0; row < c.rows; ++row) sums[row] += left[j * c.rows + row] * right;
    }
    for (int row = 0; row < c.rows; ++row)
      c.Set(c.Index(batch, row, column), alpha * sums[row] + (bias ? bias->At(row) : 0));
  }
}

}  // namespace ortt::mock
