// cuBLAS and cuBLASLt, as torch and our provider call them. Each product is one launch.
#include <cublasLt.h>
#include <cublas_v2.h>

#include <array>
#include <cstring>

#include "test/counting_cuda/tally.h"

// NOLINTBEGIN(readability-identifier-naming)
namespace ortt::counting {
namespace {

constexpr cublasStatus_t kDone = CUBLAS_STATUS_SUCCESS;

struct Layout {
  cudaDataType type;
  uint64_t rows, columns;
  int32_t batches = 1;
};

Layout& LayoutOf(cublasLtMatrixLayout_t handle) { return *reinterpret_cast<Layout*>(handle); }

// Handles share a block of zeros, so that a routine of the real cuBLAS, which is not counted here,
// sees one as uninitialized.
template <typename Handle>
cublasStatus_t Blank(Handle* handle) {
  static std::array<uint64_t, 1 << 10> zeros;
  return *handle = reinterpret_cast<Handle>(zeros.data()), kDone;
}

cublasStatus_t Multiply(const char* library, cudaDataType type, double m, double n, double k,
                        double batches = 1) {
  const bool is_half = type == CUDA_R_16F || type == CUDA_R_16BF;
  Launch(library);
  AddArithmetic(2 * m * n * k * batches, is_half);
  return kDone;
}

}  // namespace

extern "C" {

const char* cublasGetStatusString(cublasStatus_t) { return "refused by the counting card"; }
cublasStatus_t cublasCreate(cublasHandle_t* handle) { return Blank(handle); }
cublasStatus_t cublasDestroy(cublasHandle_t) { return kDone; }
cublasStatus_t cublasSetStream(cublasHandle_t, cudaStream_t) { return kDone; }
cublasStatus_t cublasSetWorkspace(cublasHandle_t, void*, size_t) { return kDone; }
cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t) { return kDone; }
cublasStatus_t cublasGetMathMode(cublasHandle_t, cublasMath_t* mode) {
  return *mode = CUBLAS_DEFAULT_MATH, kDone;
}
cublasStatus_t cublasSetPointerMode(cublasHandle_t, cublasPointerMode_t) { return kDone; }
cublasStatus_t cublasGetPointerMode(cublasHandle_t, cublasPointerMode_t* mode) {
  return *mode = CUBLAS_POINTER_MODE_HOST, kDone;
}

cublasStatus_t cublasSdot(cublasHandle_t, int k, const float*, int, const float*, int, float*) {
  return Multiply("cuBLAS", CUDA_R_32F, 1, 1, k);
}
cublasStatus_t cublasDotEx(cublasHandle_t, int k, const void*, cudaDataType type, int, const void*,
                           cudaDataType, int, void*, cudaDataType, cudaDataType) {
  return Multiply("cuBLAS", type, 1, 1, k);
}
cublasStatus_t cublasSgemv(cublasHandle_t, cublasOperation_t, int m, int k, const float*,
                           const float*, int, const float*, int, const float*, float*, int) {
  return Multiply("cuBLAS", CUDA_R_32F, m, 1, k);
}
cublasStatus_t cublasSgemm(cublasHandle_t, cublasOperation_t, cublasOperation_t, int m, int n,
                           int k, const float*, const float*, int, const float*, int, const float*,
                           float*, int) {
  return Multiply("cuBLAS", CUDA_R_32F, m, n, k);
}
cublasStatus_t cublasSgemmEx(cublasHandle_t, cublasOperation_t, cublasOperation_t, int m, int n,
                             int k, const float*, const void*, cudaDataType type, int, const void*,
                             cudaDataType, int, const float*, void*, cudaDataType, int) {
  return Multiply("cuBLAS", type, m, n, k);
}
cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t, cublasOperation_t, cublasOperation_t,
                                         int m, int n, int k, const float*, const float*, int,
                                         long long, const float*, int, long long, const float*,
                                         float*, int, long long, int batches) {
  return Multiply("cuBLAS", CUDA_R_32F, m, n, k, batches);
}
cublasStatus_t cublasGemmEx(cublasHandle_t, cublasOperation_t, cublasOperation_t, int m, int n,
                            int k, const void*, const void*, cudaDataType type, int, const void*,
                            cudaDataType, int, const void*, void*, cudaDataType, int,
                            cublasComputeType_t, cublasGemmAlgo_t) {
  return Multiply("cuBLAS", type, m, n, k);
}
cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t, cublasOperation_t, cublasOperation_t,
                                          int m, int n, int k, const void*, const void*,
                                          cudaDataType type, int, long long, const void*,
                                          cudaDataType, int, long long, const void*, void*,
                                          cudaDataType, int, long long, int batches,
                                          cublasComputeType_t, cublasGemmAlgo_t) {
  return Multiply("cuBLAS", type, m, n, k, batches);
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return Blank(handle); }
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* product, cublasComputeType_t,
                                        cudaDataType) {
  return Blank(product);
}
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t,
                                              const void*, size_t) {
  return kDone;
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t) { return kDone; }
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return Blank(preference);
}
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t,
                                                    cublasLtMatmulPreferenceAttributes_t,
                                                    const void*, size_t) {
  return kDone;
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t) { return kDone; }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t) {
  return *layout = reinterpret_cast<cublasLtMatrixLayout_t>(new Layout{type, rows, columns}), kDone;
}
cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t) {
  if (attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT)
    std::memcpy(&LayoutOf(layout).batches, value, sizeof(Layout::batches));
  return kDone;
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return delete reinterpret_cast<Layout*>(layout), kDone;
}

// Every product has an algorithm, which needs no workspace.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* count) {
  return *results = {}, *count = 1, kDone;
}
cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void*,
                              cublasLtMatrixLayout_t left, const void*, cublasLtMatrixLayout_t,
                              const void*, const void*, cublasLtMatrixLayout_t, void*,
                              cublasLtMatrixLayout_t result, const cublasLtMatmulAlgo_t*, void*,
                              size_t, cudaStream_t) {
  // Whether or not it is transposed, the left operand's two sizes are m and k.
  const Layout &a = LayoutOf(left), &d = LayoutOf(result);
  return Multiply("cuBLASLt", a.type, a.rows, a.columns, d.columns, d.batches);
}

}  // extern "C"

}  // namespace ortt::counting
// NOLINTEND(readability-identifier-naming)
