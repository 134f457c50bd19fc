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

Kernel Uniform(KernelContext& context, KernelCache& cache) {
  Launch launch(cache, "Uniform");
  DefineStream(launch, context, 0);
  return launch.Pointer("y", Operand::Output(context, 0))
      .ForEach(context.output(0).count(), "y[i] = Uniform(*seed, stream, i);");
}

Kernel Dropout(KernelContext& context, KernelCache& cache) {
  Launch launch(cache, "Dropout");
  DefineDropout(launch, context, 2, 1);
  context.AllowInPlace(0, 0);
  launch.Pointer("x", Operand::RowMajor(context, 0)).Pointer("y", Operand::Output(context, 0));
  return launch.ForEach(context.output(0).count(), "y[i] = x[i] * KEPT(i);");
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
  const DType dtype = context.input(0).dtype;
  launch.Number("ratio", Tensor::Scalar(DType::kFloat32, ratio))
      .Number("gain", Tensor::Scalar(IsHalf(dtype) ? DType::kFloat32 : dtype,
                                     ratio < 1 ? 1 / (1 - ratio) : 0));
  launch.Define("KEPT(index)", "(Uniform(*seed, stream, index) >= ratio ? gain : 0)");
}

void AddGeneratorKernels(KernelTable& table) {
  table["Range"] = {Range, [](const Call& call, const Capabilities& capabilities) {
                      return capabilities.has_doubles || !IsFloat(call[0].dtype());
                    }};
  table["ortt::Uniform"] = {Uniform};
  table["ortt::Dropout"] = {Dropout, OfFloats};
  table["ortt::Assert"] = {Assert};
}

}  // namespace ortt::gpu
