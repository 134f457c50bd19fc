#include "training_ops/gpu/launch.h"

#include <array>

#include "core/base/switches.h"
#include "training_ops/gpu/dialect.h"

namespace ortt::gpu {
namespace {

// Indices are 32 bits wide if all sizes are below this. The margin lets a kernel add a few sizes
// without overflow.
constexpr int64_t kLargestNarrow = int64_t{1} << 29;

}  // namespace

Operand Operand::Scratch(KernelContext& context, DType dtype, int64_t count) {
  const Layout layout = Layout::RowMajor(dtype, {count});
  return {Kind::kScratch, 0, layout, context.Scratch(std::max<int64_t>(layout.bytes(), 1))};
}

Operand Operand::Shifted(int64_t elements) const {
  return {kind, index, layout, offset + elements * SizeOf(layout.dtype)};
}

Operand Operand::AsBits() const {
  return {kind, index, {BitsOf(layout.dtype), layout.shape, layout.strides}, offset};
}

std::byte* Operand::In(const KernelArgs& args) const {
  if (kind == Kind::kScratch) return args.scratch + offset;
  return static_cast<std::byte*>((kind == Kind::kInput ? args.inputs : args.outputs)[index]) +
         offset;
}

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
  parameters_.push_back({Format("PARAMETER({})", name), operand, {.is_address = true}});
  opening_ += Format("GLOBAL {0}* const {1} = (GLOBAL {0}*)ADDRESS({1});\n", TypeName(dtype), name);
  largest_ =
      std::max({largest_, operand.layout.count(), operand.layout.Span().bytes / SizeOf(dtype)});
  return *this;
}

Launch& Launch::Size(const std::string& name, int64_t size) {
  parameters_.push_back({name, std::nullopt, {static_cast<uint64_t>(size), 0}});
  largest_ = std::max(largest_, std::abs(size));
  return *this;
}

Launch& Launch::Number(const std::string& name, const Tensor& scalar) {
  Argument number = {0, static_cast<int>(SizeOf(scalar.dtype()))};
  scalar.ToBytes().copy(reinterpret_cast<char*>(&number.bits), number.bytes);
  parameters_.push_back(
      {Format("const {} {}", TypeName(scalar.dtype()), name), std::nullopt, number});
  return *this;
}

Launch& Launch::MayFail(KernelContext& context, std::function<Error(int64_t)> error) {
  failure_ = Operand::Scratch(context, DType::kInt64, 2);
  error_ = std::move(error);
  return Pointer("failure", failure_);
}

Kernel Launch::ForEach(int64_t count, const std::string& body) {
  return Size("count", count)
      .ForGroups({count}, "const I i = GROUP * LANES + LANE;\nif (i >= count) return;\n" + body);
}

Kernel Launch::ForGroups(const Grid& grid, const std::string& body) {
  const bool is_narrow = largest_ < kLargestNarrow && IsEnabled("narrow-indices");
  const char* index_type = is_narrow ? "i32" : "i64";
  std::string list;
  std::vector<Argument> numbers;
  std::vector<std::pair<size_t, Operand>> addresses;
  for (const auto& [declaration, operand, number] : parameters_) {
    if (operand) addresses.emplace_back(numbers.size(), *operand);
    numbers.push_back(number);
    list += list.empty() ? "" : ", ";
    list += number.bytes > 0 ? declaration : Format("const {} {}", index_type, declaration);
    if (number.bytes == 0) numbers.back().bytes = is_narrow ? 4 : 8;
  }
  KernelCache::Entry* entry = &cache_->Declare(
      title_,
      Format("({}) {{\ntypedef {} I;\n{}{}\n{}}}", list, index_type, opening_, body, closing_));
  Kernel launch = [=, cache = cache_](const KernelArgs& args) {
    std::vector<Argument> arguments = numbers;
    for (const auto& [position, operand] : addresses) {
      arguments[position].bits = reinterpret_cast<uint64_t>(operand.In(args));
    }
    cache->Launch(*entry, grid, arguments);
  };
  if (!error_) return launch;
  return [launch, driver = &cache_->driver(), failure = failure_,
          error = error_](const KernelArgs& args) {
    std::array<int64_t, 2> report{};
    driver->Write(report.data(), failure.In(args), sizeof(report));
    launch(args);
    driver->Read(failure.In(args), report.data(), sizeof(report));
    if (report[0] != 0) throw error(report[1]);
  };
}

Kernel InSequence(std::vector<Kernel> kernels) {
  if (kernels.size() == 1) return kernels[0];
  return [kernels = std::move(kernels)](const KernelArgs& args) {
    for (const Kernel& kernel : kernels) kernel(args);
  };
}

}  // namespace ortt::gpu
