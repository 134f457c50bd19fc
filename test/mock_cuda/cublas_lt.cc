// cuBLASLt's product with a bias, as our provider calls it. The constants and the sizes of
// attributes are checked against NVIDIA's header.
#include <cublasLt.h>

#include <cstring>

#include "test/mock_cuda/matrices.h"

// NOLINTBEGIN(readability-identifier-naming)
namespace ortt::mock {
namespace {

struct LtProduct {
  cublasOperation_t a_form = CUBLAS_OP_N, b_form = CUBLAS_OP_N;
  cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
};

struct LtWishes {
  uint64_t workspace_bytes = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  uint32_t a = 256, b = 256, c = 256, d = 256;  // The alignments that the caller promises.
};

template <typename Own, typename Handle>
Own& Opened(Handle handle) {
  return *reinterpret_cast<Own*>(handle);
}

template <typename Own, typename Handle>
cublasStatus_t Make(Handle* handle, Own own = {}) {
  return *handle = reinterpret_cast<Handle>(new Own(own)), CUBLAS_STATUS_SUCCESS;
}

template <typename Own, typename Handle>
cublasStatus_t Destroy(Handle handle) {
  return delete &Opened<Own>(handle), CUBLAS_STATUS_SUCCESS;
}

template <typename T>
cublasStatus_t Assign(T& field, const void* value, size_t bytes) {
  if (bytes != sizeof(T)) return CUBLAS_STATUS_INVALID_VALUE;
  return std::memcpy(static_cast<void*>(&field), value, bytes), CUBLAS_STATUS_SUCCESS;
}

Matrices Side(const void* data, cublasLtMatrixLayout_t layout, cublasOperation_t form) {
  Matrices side = Opened<Matrices>(layout);
  side.data = data;
  side.form = form;
  if (form == CUBLAS_OP_T) std::swap(side.rows, side.columns);
  return side;
}

}  // namespace

static_assert(sizeof(cublasLtMatmulHeuristicResult_t) == 96);

extern "C" {

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return Make<char>(handle); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* product,
                                        cublasComputeType_t precision, cudaDataType_t scalars) {
  if (precision != CUBLAS_COMPUTE_32F || scalars != CUDA_R_32F) return CUBLAS_STATUS_NOT_SUPPORTED;
  return Make<LtProduct>(product);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t what,
                                              const void* value, size_t bytes) {
  LtProduct& product = Opened<LtProduct>(handle);
  if (what == CUBLASLT_MATMUL_DESC_TRANSA) return Assign(product.a_form, value, bytes);
  if (what == CUBLASLT_MATMUL_DESC_TRANSB) return Assign(product.b_form, value, bytes);
  if (what == CUBLASLT_MATMUL_DESC_EPILOGUE) return Assign(product.epilogue, value, bytes);
  if (what == CUBLASLT_MATMUL_DESC_BIAS_POINTER) return Assign(product.bias, value, bytes);
  return CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t pitch) {
  return Make(layout, Matrices{nullptr, type, static_cast<int>(rows), static_cast<int>(columns),
                               static_cast<int>(pitch)});
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* wishes) {
  return Make<LtWishes>(wishes);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t what,
                                                    const void* value, size_t bytes) {
  LtWishes& wishes = Opened<LtWishes>(handle);
  if (what == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
    return Assign(wishes.workspace_bytes, value, bytes);
  if (what == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
    return Assign(wishes.reductions, value, bytes);
  if (what == CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES) return Assign(wishes.a, value, bytes);
  if (what == CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES) return Assign(wishes.b, value, bytes);
  if (what == CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES) return Assign(wishes.c, value, bytes);
  if (what == CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES) return Assign(wishes.d, value, bytes);
  return CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t product) {
  return Destroy<LtProduct>(product);
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return Destroy<Matrices>(layout);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t wishes) {
  return Destroy<LtWishes>(wishes);
}

// The mock's algorithm holds the promises under which it was chosen.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t wishes, int,
                                              cublasLtMatmulHeuristicResult_t* choices,
                                              int* count) {
  *choices = {};
  std::memcpy(&choices->algo, &Opened<LtWishes>(wishes), sizeof(LtWishes));
  return *count = 1, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t handle, const void* alpha,
                              const void* a_data, cublasLtMatrixLayout_t a_layout,
                              const void* b_data, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void*, cublasLtMatrixLayout_t, void* d_data,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  const Locked card;
  const LtProduct& product = Opened<LtProduct>(handle);
  const auto& promised = Opened<const LtWishes>(algorithm);
  const auto is_aligned = [](const void* address, uint32_t bytes) {
    return reinterpret_cast<uintptr_t>(address) % bytes == 0;
  };
  Matrices a = Side(a_data, a_layout, product.a_form), b = Side(b_data, b_layout, product.b_form),
           d = Side(d_data, d_layout, CUBLAS_OP_N);
  Matrices bias = {product.bias, d.type, d.rows, 1, d.rows};
  const bool keeps_promises = is_aligned(a_data, promised.a) && is_aligned(b_data, promised.b) &&
                              is_aligned(d_data, promised.d) &&
                              is_aligned(product.bias, promised.d) && is_aligned(workspace, 256) &&
                              workspace_bytes >= promised.workspace_bytes &&
                              card->Reach(workspace, workspace_bytes);
  const bool fits = a.rows == d.rows && b.columns == d.columns && a.columns == b.rows &&
                    a.type == b.type && a.type == d.type;
  if (!keeps_promises || promised.reductions != CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE || !fits ||
      product.epilogue != CUBLASLT_EPILOGUE_BIAS || *static_cast<const float*>(beta) != 0 ||
      !a.Reach(1) || !b.Reach(1) || !d.Reach(1) || !bias.Reach(1))
    return CUBLAS_STATUS_INVALID_VALUE;
  card->precisions.insert(16);
  ++card->calls["cublasLtMatmul"];
  const auto run = [=, factor = *static_cast<const float*>(alpha)] {
    return Multiply(0, factor, false, a, b, d, &bias), true;
  };
  return Queue(stream, run) ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

}  // extern "C"

}  // namespace ortt::mock
// NOLINTEND(readability-identifier-naming)
