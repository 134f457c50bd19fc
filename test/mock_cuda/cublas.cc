// cuBLAS's batched product, as our provider calls it.
#include <cublas_v2.h>

#include <bit>
#include <vector>

#include "test/mock_cuda/card.h"

// NOLINTBEGIN(readability-identifier-naming)
namespace ortt::mock {
namespace {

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
    return std::bit_cast<float>((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13) * 0x1p112;
  }

  void Set(size_t index, double value) const {
    if (type == CUDA_R_64F) {
      static_cast<double*>(const_cast<void*>(data))[index] = value;
    } else {
      static_cast<float*>(const_cast<void*>(data))[index] = static_cast<float>(value);
    }
  }

  const void* data;
  cudaDataType type;
  int rows = 1, columns = 1, pitch = 1;
  int64_t stride = 0;
  cublasOperation_t form = CUBLAS_OP_N;
};

void Multiply(int batch, double alpha, bool is_tf32, const Matrices& a, const Matrices& b,
              const Matrices& c) {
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
    for (int row = 0; row < c.rows; ++row) c.Set(c.Index(batch, row, column), alpha * sums[row]);
  }
}

}  // namespace

extern "C" {

// A handle holds its stream.
const char* cublasGetStatusString(cublasStatus_t) { return "refused by the mock"; }
cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return *handle = reinterpret_cast<cublasHandle_t>(new void*()), CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return *reinterpret_cast<void**>(handle) = stream, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t a_form, cublasOperation_t b_form, int m, int n, int k,
    const void* alpha, const void* a_data, cudaDataType a_type, int a_pitch, long long a_stride,
    const void* b_data, cudaDataType b_type, int b_pitch, long long b_stride, const void* beta,
    void* c_data, cudaDataType c_type, int c_pitch, long long c_stride, int batches,
    cublasComputeType_t precision, cublasGemmAlgo_t algorithm) {
  const Locked card;
  Matrices a = {a_data, a_type, m, k, a_pitch, a_stride, a_form},
           b = {b_data, b_type, k, n, b_pitch, b_stride, b_form},
           c = {c_data, c_type, m, n, c_pitch, c_stride};
  const bool is_double = a_type == CUDA_R_64F, is_float = a_type == CUDA_R_32F;
  const bool is_known = is_double || is_float || a_type == CUDA_R_16F || a_type == CUDA_R_16BF;
  const bool is_tf32 = precision == CUBLAS_COMPUTE_32F_FAST_TF32 && is_float;
  const bool is_exact = precision == (is_double ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F);
  if (!is_known || !(is_exact || is_tf32) || a_type != b_type ||
      c_type != (is_double ? CUDA_R_64F : CUDA_R_32F) || algorithm != CUBLAS_GEMM_DEFAULT)
    return CUBLAS_STATUS_NOT_SUPPORTED;
  const auto scalar = [&](const void* number) { return Matrices{number, c_type}.At(0); };
  if (Contexts() == 0 || !a.Reach(batches) || !b.Reach(batches) || !c.Reach(batches) ||
      scalar(beta) != 0)
    return CUBLAS_STATUS_INVALID_VALUE;
  card->precisions.insert(is_tf32 ? 19 : is_double ? 64 : is_float ? 32 : 16);
  card->used_streams.insert(*reinterpret_cast<void**>(handle));
  for (int batch = 0; batch < batches; ++batch) Multiply(batch, scalar(alpha), is_tf32, a, b, c);
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"

}  // namespace ortt::mock
// NOLINTEND(readability-identifier-naming)
