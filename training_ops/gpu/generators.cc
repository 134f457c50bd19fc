// Ranges, random numbers, dropout and assertions.
#include "training_ops/gpu/kernels.h"

namespace ortt::gpu {
namespace {

Kernel Range(KernelContext& context, KernelCache& cache) {
  const Call& call = context.call();
  const bool is_float = IsFloat(call[0].dtype());
  const auto wide = [&](int input) {
    const Tensor& number = *call[input].constant();
    return is_float ? Tensor::Scalar(DType::kFloat64, number.ToScalar())
                    : Tensor::Integer(number.ToIntegers()[0]);
  };
  Launch launch(cache, "Range");
  launch.Type("T", call[0].dtype()).Type("Wide", is_float ? DType::kFloat64 : DType::kUInt64);
  launch.Number("start", wide(0))
      .Number("delta", wide(2))
      .Pointer("y", Operand::Output(context, 0));
  return launch.ForEach(context.output(0).count(),
                        "y[i] = (T)((Wide)start + (Wide)i * (Wide)delta);");
}

void DefineStream(Launch& launch, const KernelContext& context, int seed_input) {
  launch.Pointer("seed", Operand::Input(context, seed_input))
      .Number("stream", Tensor::Integer(context.call().attributes.Int("stream", 0)));
}

// Each lane makes one draw, and writes `value` for each of its four numbers.
Kernel FromDraws(KernelContext& context, Launch& launch, const std::string& value) {
  const int64_t size = context.output(0).count();
  DefineStream(launch, context, 0);
  launch.Pointer("y", Operand::Output(context, 0)).Size("size", size);
  return launch.ForEach(CeilDiv(size, 64) * 16, Format(R"(
    const Draw draw = Philox(*seed, stream, i);
    FOR_VECTOR(4) {{
      const I at = i / 16 * 64 + e * 16 + i % 16;
      if (at < size) y[at] = {};
    }})",
                                                       value));
}

Kernel Uniform(KernelContext& context, KernelCache& cache) {
  Launch launch(cache, "Uniform");
  return FromDraws(context, launch, "draw.at[e]");
}

// Dropout is lowered to this mask and element-wise steps, which fuse with their neighbours.
Kernel Kept(KernelContext& context, KernelCache& cache) {
  Launch launch(cache, "Kept");
  return FromDraws(context, launch.Pointer("ratio", Operand::Input(context, 2)),
                   "draw.at[e] >= *ratio");
}

Kernel Assert(KernelContext& context, KernelCache& cache) {
  const Attributes& attributes = context.call().attributes;
  const Error error(attributes.Flag("is_index") ? ErrorKind::kOutOfRange : ErrorKind::kInvalid,
                    attributes.Get<std::string>("message"));
  const int64_t size = context.input(0).count();
  Launch launch(cache, "Assert");
  launch.Pointer("x", Operand::RowMajor(context, 0))
      .Pointer("passed", Operand::Output(context, 0))
      .Size("size", size);
  launch.MayFail(context, [error](int64_t) { return Error(error); });
  return launch.ForEach(size + 1, "if (i == size) *passed = 1; else if (x[i] == 0) FAIL(0);");
}

}  // namespace

void DefineDropout(Launch& launch, const KernelContext& context, int seed_input, int ratio_input) {
  const double ratio = context.call()[ratio_input].constant()->ToScalar();
  if (ratio == 0) {
    launch.Define("KEPT(index)", "1");
    return;
  }
  DefineStream(launch, context, seed_input);
  launch.Number("ratio", Tensor::Scalar(DType::kFloat32, ratio))
      .Number("gain",
              Tensor::Scalar(Working(context.input(0).dtype), ratio < 1 ? 1 / (1 - ratio) : 0));
  launch.Define("KEPT(index)", "(Uniform(*seed, stream, index) >= ratio ? gain : 0)");
}

void AddGeneratorKernels(KernelTable& table) {
  table["Range"] = {Range, [](const Call& call, const Capabilities& capabilities) {
                      return capabilities.has_doubles || !IsFloat(call[0].dtype());
                    }};
  table["ortt::Uniform"] = {Uniform};
  table["ortt::Kept"] = {Kept, [](const Call& call, const Capabilities&) {
                           return call[2].dtype() == DType::kFloat32 && call[2].rank() == 0;
                         }};
  table["ortt::Assert"] = {Assert};
}

}  // namespace ortt::gpu
