#include "training_ops/gpu/kernel_cache.h"

#include <algorithm>

#include "training_ops/gpu/dialect.h"

namespace ortt::gpu {

// A kernel's name is derived from its text, so that the drivers' disk caches hit in later
// processes.
std::shared_ptr<KernelCache::Entry> KernelCache::Declare(const std::string& title,
                                                         const std::string& text) {
  const std::scoped_lock lock(mutex_);
  const auto [place, is_new] = entries_.try_emplace(text);
  Entry& entry = place->second;
  if (is_new) {
    entry.name = Format("{}_{:016x}", title, std::hash<std::string>()(text));
    entry.source = Format("KERNEL {}{}\n", entry.name, text);
    entry.lanes = capabilities_.lanes;
  }
  std::shared_ptr<Entry> handle = entry.handle.lock();
  if (!handle) entry.handle = handle = {&entry, [](Entry*) {}};
  if (!entry.compiled && entry.lanes == capabilities_.lanes) pending_.insert(handle);
  return handle;
}

int64_t KernelCache::LanesOf(Entry& kernel) {
  if (!kernel.compiled) Prepare(kernel);
  return kernel.lanes;
}

void KernelCache::Launch(const Entry& kernel, int64_t groups, std::span<const Argument> arguments) {
  ORTT_CHECK(groups <= INT32_MAX, "the tensors are too large for one launch");
  if (groups > 0) driver_->Launch(kernel.compiled, groups, kernel.lanes, arguments);
}

std::vector<std::string> KernelCache::Sources() {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> sources;
  for (const auto& [text, entry] : entries_) {
    if (entry.compiled || !entry.handle.expired()) sources.push_back(entry.source);
  }
  return sources;
}

void KernelCache::Prepare(Entry& kernel) {
  const std::scoped_lock lock(mutex_);
  std::vector<Entry*> all;
  for (const std::weak_ptr<Entry>& handle : std::exchange(pending_, {})) {
    if (const std::shared_ptr<Entry> held = handle.lock()) all.push_back(held.get());
  }
  std::ranges::sort(all, {}, &Entry::name);
  if (!all.empty()) {
    try {
      Compile(all);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      // Each kernel is then compiled alone at its launch, which isolates the faulty one.
    }
  }
  while (!kernel.compiled) {
    if (kernel.lanes == 0)
      Fail<ErrorKind::kUnsupported>("the device cannot run the kernel {}", kernel.name);
    Compile({&kernel});
  }
}

// A kernel that needs too many registers or too much local memory gets a smaller work-group.
void KernelCache::Compile(const std::vector<Entry*>& kernels) {
  const int64_t lanes = kernels[0]->lanes;
  std::string source = Prelude(lanes);
  std::vector<std::string> names;
  for (const Entry* kernel : kernels) {
    source += kernel->source;
    names.push_back(kernel->name);
  }
  const std::vector<void*> compiled = driver_->Compile(source, names, lanes);
  for (size_t index = 0; index < kernels.size(); ++index) {
    if (!compiled[index]) kernels[index]->lanes /= 2;
    kernels[index]->compiled = compiled[index];
  }
}

}  // namespace ortt::gpu
