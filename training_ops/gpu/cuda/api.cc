#include "training_ops/gpu/cuda/api.h"

#include <cstdlib>

#include "core/base/error.h"

namespace ortt::gpu {

std::vector<std::string> ToolkitFiles(const std::string& name) {
  const char* home = std::getenv("CUDA_HOME");
  std::vector<std::string> files;
  for (const std::string& folder :
       {std::string(), Format("{}/lib64/", home ? home : "/usr/local/cuda")}) {
    for (const char* version : {".13", ".12"})
      files.push_back(Format("{}lib{}.so{}", folder, name, version));
  }
  return files;
}

}  // namespace ortt::gpu
