#include "training_ops/gpu/library.h"

#include <dlfcn.h>

#include "core/base/error.h"

namespace ortt::gpu {

Library::Library(const std::string& need, const std::vector<std::string>& files) {
  std::string first_failure;
  for (const int only_loaded : {RTLD_NOLOAD, 0}) {
    for (const std::string& file : files) {
      handle_ = dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL | only_loaded);
      file_ = file;
      if (handle_) return;
      const char* failure = dlerror();  // NOLINT(concurrency-mt-unsafe)
      if (only_loaded == 0 && failure && first_failure.empty()) first_failure = failure;
    }
  }
  Fail<ErrorKind::kUnsupported>("{}, which could not be loaded: {}", need, first_failure);
}

void* Library::Find(const char* symbol) const {
  void* const found = dlsym(handle_, symbol);
  if (!found) Fail<ErrorKind::kUnsupported>("{} is too old: it lacks {}", file_, symbol);
  return found;
}

}  // namespace ortt::gpu
