// cuBLAS is column-major, so it is asked for the transposed product, b^T * a^T.
#include "training_ops/gpu/cuda/blas.h"

#include <bit>

namespace ortt::gpu {
namespace {

int CodeOf(DType dtype) {
  static const std::map<DType, int> codes = {{DType::kFloat16, CublasApi::kFloat16},
                                             {DType::kBFloat16, CublasApi::kBFloat16},
                                             {DType::kFloat32, CublasApi::kFloat32},
                                             {DType::kFloat64, CublasApi::kFloat64}};
  return codes.at(dtype);
}

// The largest power of two, up to 256, that divides all the addresses.
uint32_t AlignmentOf(std::initializer_list<const void*> addresses) {
  uintptr_t bits = 256;
  for (const void* address : addresses) bits |= reinterpret_cast<uintptr_t>(address);
  return 1U << std::countr_zero(bits);
}

}  // namespace

template <typename Signature, typename... Args>
void CudaBlas::Do(const Function<Signature>& function, Args... args) const {
  const int status = function(args...);
  if (status == CublasApi::kOutOfMemory)
    throw OutOfMemory(Format("CUDA is out of memory in {}", function.name()));
  ORTT_CHECK(status == 0, "{} failed: {}", function.name(), api_.explain(status));
}

void CudaBlas::Multiply(void* stream, bool allows_tf32, const Multiplication& x,
                        const Factors& at) {
  const std::scoped_lock lock(mutex_);
  if (at.bias) return MultiplyAndAdd(stream, x, at);
  const bool is_double = x.dtype == DType::kFloat64;
  const int operands = CodeOf(x.dtype);
  const int result = IsHalf(x.dtype) && !x.rounds ? CublasApi::kFloat32 : operands;
  const int in_floats =
      allows_tf32 && x.dtype == DType::kFloat32 ? CublasApi::kInTf32 : CublasApi::kInFloat32;
  const float one = 1;
  const double wide_one = 1, zero = 0;  // Zero has the same bits in both types.
  const auto narrow = [](int64_t size) { return static_cast<int>(size); };
  Do(api_.gemm, HandleFor(stream), int{x.b.is_transposed}, int{x.a.is_transposed}, narrow(x.n),
     narrow(x.m), narrow(x.k), is_double ? static_cast<const void*>(&wide_one) : &one, at.b,
     operands, narrow(x.b.pitch), x.b.batch_stride, at.a, operands, narrow(x.a.pitch),
     x.a.batch_stride, &zero, at.c, result, narrow(x.c.pitch), x.c.batch_stride, narrow(x.batch),
     is_double ? CublasApi::kInFloat64 : in_floats, CublasApi::kAnyAlgorithm);
}

// The descriptors are plain structs on the host, and cuBLASLt caches its choices of algorithm.
void CudaBlas::MultiplyAndAdd(void* stream, const Multiplication& x, const Factors& at) {
  using Lt = CublasLtApi;
  const auto make = [this](const auto& create, const Function<int(void*)>& destroy, auto... args) {
    void* made = nullptr;
    Do(create, &made, args...);
    return std::shared_ptr<void>(made, [&destroy](void* held) { destroy(held); });
  };
  const auto set = [this](const auto& setter, const std::shared_ptr<void>& of, int what,
                          auto value) {
    Do(setter, of.get(), what, static_cast<const void*>(&value), sizeof(value));
  };
  const auto transposed = [&](const Matrices& side, int64_t rows, int64_t columns) {
    if (side.is_transposed) std::swap(rows, columns);
    return make(lt_.create_layout, lt_.destroy_layout, CodeOf(x.dtype), columns, rows, side.pitch);
  };
  const auto a = transposed(x.a, x.m, x.k), b = transposed(x.b, x.k, x.n),
             c = transposed(x.c, x.m, x.n);

  const auto product =
      make(lt_.create_product, lt_.destroy_product, CublasApi::kInFloat32, CublasApi::kFloat32);
  set(lt_.set_product, product, Lt::kTransposesFirst, int32_t{x.b.is_transposed});
  set(lt_.set_product, product, Lt::kTransposesSecond, int32_t{x.a.is_transposed});
  set(lt_.set_product, product, Lt::kEpilogue, uint32_t{Lt::kAddsBias});
  set(lt_.set_product, product, Lt::kBias, at.bias);

  const auto wishes = make(lt_.create_wishes, lt_.destroy_wishes);
  set(lt_.set_wishes, wishes, Lt::kWorkspaceBytes, uint64_t{kBlasWorkspaceBytes});
  set(lt_.set_wishes, wishes, Lt::kReductions, uint32_t{Lt::kReducesInFloat32});
  for (const int matrix : Lt::kAlignments)
    set(lt_.set_wishes, wishes, matrix, AlignmentOf({at.a, at.b, at.c, at.bias}));

  if (!lt_handle_) Do(lt_.create, &lt_handle_);
  Lt::Choice choice;
  int choices = 0;
  Do(lt_.choose, lt_handle_, product.get(), b.get(), a.get(), c.get(), c.get(), wishes.get(), 1,
     &choice, &choices);
  ORTT_CHECK(choices > 0,
             "cuBLASLt has no kernel for this product. ORTT_DISABLE=half-results avoids it");
  const float one = 1, zero = 0;
  Do(lt_.multiply, lt_handle_, product.get(), &one, at.b, b.get(), at.a, a.get(), &zero, at.c,
     c.get(), at.c, c.get(), choice.algorithm.data(), at.workspace, kBlasWorkspaceBytes, stream);
}

void CudaBlas::Prepare(void* stream) {
  const std::scoped_lock lock(mutex_);
  HandleFor(stream);
}

// Each stream gets its own cuBLAS handle. Streams that shared a handle would share its workspace,
// and results could vary from run to run.
void* CudaBlas::HandleFor(void* stream) {
  if (const auto known = handles_.find(stream); known != handles_.end()) return known->second;
  void* handle = nullptr;
  Do(api_.create, &handle);
  Do(api_.set_stream, handle, stream);
  Do(api_.set_mode, handle, CublasApi::kNoSumsInHalves);
  return handles_[stream] = handle;
}

}  // namespace ortt::gpu
