// Compiles the dialect with NVRTC, which needs no GPU.
#pragma once

#include "training_ops/gpu/cuda/api.h"

namespace ortt::gpu {

class CudaCompiler {
 public:
  // Returns machine code for a compute capability, such as 90. If the card is newer than NVRTC,
  // returns PTX, which the card's driver compiles. `report` receives the assembler's account of
  // each kernel's registers and spills.
  std::string Compile(const std::string& source, int capability,
                      std::string* report = nullptr) const;

 private:
  template <typename Signature, typename... Args>
  void Do(const Function<Signature>& function, Args... args) const;
  std::string Fetch(const NvrtcApi::Result& result, void* program) const;
  int ArchitectureFor(int capability) const;

  NvrtcApi api_;
};

}  // namespace ortt::gpu
