#include "training_ops/gpu/launch.h"

#include <bit>

#include "core/base/switches.h"
#include "training_ops/gpu/dialect.h"

namespace ortt::gpu {
namespace {

// Indices are 32 bits wide if all sizes are below this. The margin lets a kernel add a few sizes
// without overflow.
constexpr int64_t kLargestNarrow = int64_t{1} << 29;

}  // namespace

Launch& Launch::Type(const std::string& name, DType dtype) {
  opening_ += Format("typedef {} {};\n", TypeName(dtype), name);
  return *this;
}

Launch& Launch::Define(const std::string& macro, const std::string& text) {
  opening_ += Format("#define {} {}\n", macro, text);
  closing_ += Format("#undef {}\n", macro.substr(0, macro.find('(')));
  return *this;
}

Launch& Launch::Pointer(const std::string& name, const Operand& operand) {
  const DType dtype = operand.layout.dtype;
  job_.parameters.push_back({name, operand});
  opening_ += Format("GLOBAL {0}* const {1} = (GLOBAL {0}*)ADDRESS({1});\n", TypeName(dtype), name);
  largest_ =
      std::max({largest_, operand.layout.count(), operand.layout.Span().bytes / SizeOf(dtype)});
  return *this;
}

Launch& Launch::Size(const std::string& name, int64_t size) {
  job_.parameters.push_back({.name = name, .bits = static_cast<uint64_t>(size)});
  largest_ = std::max(largest_, std::abs(size));
  return *this;
}

Launch& Launch::Number(const std::string& name, const Tensor& scalar) {
  uint64_t bits = 0;
  scalar.ToBytes().copy(reinterpret_cast<char*>(&bits), sizeof(bits));
  job_.parameters.push_back({.name = name, .dtype = scalar.dtype(), .bits = bits});
  return *this;
}

// Granlund and Montgomery's method, which is exact for dividends below 2^31.
Launch& Launch::Divisor(const std::string& name, int64_t size) {
  const auto divisor = static_cast<uint64_t>(std::clamp<int64_t>(size, 1, kLargestNarrow));
  const uint64_t shift = std::bit_width(divisor - 1);
  const uint64_t factor = (((uint64_t{1} << shift) - divisor) << 32) / divisor + 1;
  job_.parameters.push_back({.name = name + "_factor", .dtype = DType::kUInt32, .bits = factor});
  job_.parameters.push_back({.name = name + "_shift", .dtype = DType::kUInt32, .bits = shift});
  return Size(name, size);
}

Launch& Launch::Floats(const std::string& name, const Operand& operand) {
  const DType dtype = operand.layout.dtype;
  return Pointer(name, operand)
      .Define(name + "_widened(x)", IsHalf(dtype) ? Format("From_{}(x)", Name(dtype)) : "(x)")
      .Define(name + "_rounded(x)", IsHalf(dtype) ? Format("To_{}(x)", Name(dtype)) : "(x)");
}

Launch& Launch::Vectors(const std::string& name, const Operand& operand, int64_t width) {
  const DType dtype = operand.layout.dtype;
  const int64_t alignment = std::min(width * SizeOf(dtype), kVectorBytes);
  Floats(name, operand).job_.parameters.back().alignment = alignment;
  opening_ += Format("typedef struct ALIGNED({}) {{ {} at[{}]; }} {}_vector;\n", alignment,
                     TypeName(dtype), width, name);
  return *this;
}

Launch& Launch::MayFail(KernelContext& context, CheckError error) {
  return Pointer("verdict", Operand::Input(context, context.AddCheck(std::move(error))));
}

Launch& Launch::AsCopy() {
  job_.is_copy = true;
  return *this;
}

Kernel Launch::ForEach(int64_t count, const std::string& body) {
  return Size("count", count)
      .ForGroups({count}, "const I i = GROUP * LANES + LANE;\nif (i >= count) return;\n" + body);
}

Kernel Launch::ForGroups(const Grid& grid, const std::string& body) {
  const bool is_narrow = largest_ < kLargestNarrow && IsEnabled("narrow-indices");
  const DType index_type = is_narrow ? DType::kInt32 : DType::kInt64;
  Job job = job_;
  for (Job::Parameter& parameter : job.parameters) {
    if (parameter.dtype == DType::kUnknown) parameter.dtype = index_type;
  }
  job.body = Format("typedef {} I;\n{}{}\n{}", TypeName(index_type), opening_, body, closing_);
  job.grid = grid;
  return AsKernel(*cache_, std::move(job));
}

int64_t VectorWidth(DType dtype, int64_t size) {
  const int64_t width = kVectorBytes / std::max<int64_t>(SizeOf(dtype), 2);
  return size % width == 0 && IsEnabled("vectors") ? width : 1;
}

}  // namespace ortt::gpu
