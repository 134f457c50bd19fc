// cuBLAS's batched product, as our provider calls it.
#include <cublas_v2.h>

#include "test/mock_cuda/matrices.h"

// NOLINTBEGIN(readability-identifier-naming)
namespace ortt::mock {

extern "C" {

// A handle holds its stream.
const char* cublasGetStatusString(cublasStatus_t) { return "refused by the mock"; }
cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return *handle = reinterpret_cast<cublasHandle_t>(new void*()), CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return *reinterpret_cast<void**>(handle) = stream, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t mode) {
  return mode == CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION ? CUBLAS_STATUS_SUCCESS
                                                                  : CUBLAS_STATUS_NOT_SUPPORTED;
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
      (c_type != a_type && (is_double || c_type != CUDA_R_32F)) || algorithm != CUBLAS_GEMM_DEFAULT)
    return CUBLAS_STATUS_NOT_SUPPORTED;
  const auto scalar = [&](const void* number) {
    return Matrices{number, is_double ? CUDA_R_64F : CUDA_R_32F}.At(0);
  };
  if (!a.Reach(batches) || !b.Reach(batches) || !c.Reach(batches) || scalar(beta) != 0)
    return CUBLAS_STATUS_INVALID_VALUE;
  card->precisions.insert(is_tf32 ? 19 : is_double ? 64 : is_float ? 32 : 16);
  ++card->calls[c_type == a_type ? "gemm" : "widening gemm"];
  const auto run = [=, factor = scalar(alpha)] {
    for (int batch = 0; batch < batches; ++batch) Multiply(batch, factor, is_tf32, a, b, c);
    return true;
  };
  return Queue(*reinterpret_cast<void**>(handle), run) ? CUBLAS_STATUS_SUCCESS
                                                       : CUBLAS_STATUS_EXECUTION_FAILED;
}

}  // extern "C"

}  // namespace ortt::mock
// NOLINTEND(readability-identifier-naming)
