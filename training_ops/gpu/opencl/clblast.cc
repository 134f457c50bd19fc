#include "training_ops/gpu/opencl/clblast.h"

#include <algorithm>

namespace ortt::gpu {
namespace {

constexpr int kRowMajor = 101, kAsItIs = 111, kTransposed = 112;

int FormOf(const Matrices& side) { return side.is_transposed ? kTransposed : kAsItIs; }

}  // namespace

void ClBlast::Multiply(cl_command_queue queue, const Multiplication& x, Place a, Place b, Place c) {
  const auto start = [&](const Place& place, const Matrices& side, int64_t matrix) {
    return place.offset / SizeOf(x.dtype) + matrix * side.batch_stride;
  };
  const auto end = [&](const Place& place, const Matrices& side, int64_t rows, int64_t columns) {
    return start(place, side, x.batch - 1) + (side.is_transposed ? columns : rows) * side.pitch;
  };
  ORTT_CHECK(
      std::max({end(a, x.a, x.m, x.k), end(b, x.b, x.k, x.n), end(c, x.c, x.m, x.n)}) <= INT32_MAX,
      "CLBlast cannot reach beyond 2^31 elements of a buffer");

  // Above a size that depends on the device, CLBlast works on padded copies. Its batched routine
  // then ignores the offset and the stride of a matrix that needs no padding, so such products run
  // one at a time. To detect that case, we ask whether a product of matrices at an offset would
  // need scratch memory.
  const auto multiply = [&](const auto& routines) {
    const auto call = [&](const auto& routine, auto... rest) {
      Do(routine, kRowMajor, FormOf(x.a), FormOf(x.b), x.m, x.n, x.k, rest...);
    };
    size_t scratch = 0;
    call(routines.scratch, 1, x.a.pitch, 1, x.b.pitch, 1, x.c.pitch, &queue, &scratch);
    if (scratch == 0) {
      const int64_t c_stride = std::max<int64_t>(x.c.batch_stride, 1);  // CLBlast refuses 0.
      return call(routines.batch, 1.F, a.buffer, start(a, x.a, 0), x.a.pitch, x.a.batch_stride,
                  b.buffer, start(b, x.b, 0), x.b.pitch, x.b.batch_stride, 0.F, c.buffer,
                  start(c, x.c, 0), x.c.pitch, c_stride, x.batch, &queue, nullptr);
    }
    for (int64_t i = 0; i < x.batch; ++i) {
      call(routines.one, 1.F, a.buffer, start(a, x.a, i), x.a.pitch, b.buffer, start(b, x.b, i),
           x.b.pitch, 0.F, c.buffer, start(c, x.c, i), x.c.pitch, &queue, nullptr);
    }
  };
  const std::scoped_lock lock(mutex_);
  x.dtype == DType::kFloat64 ? multiply(of_doubles_) : multiply(of_floats_);
}

}  // namespace ortt::gpu
