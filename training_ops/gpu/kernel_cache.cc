#include "training_ops/gpu/kernel_cache.h"

#include "training_ops/gpu/dialect.h"

namespace ortt::gpu {

// A name follows from the text, so that the drivers' caches on disk serve the next process.
const KernelCache::Entry& KernelCache::Declare(const std::string& title, const std::string& text) {
  const std::scoped_lock lock(mutex_);
  const auto [place, is_new] = entries_.try_emplace(text);
  Entry& entry = place->second;
  if (is_new) {
    entry.name = Format("{}_{:016x}", title, std::hash<std::string>()(text));
    entry.source = Format("KERNEL {}{}\n", entry.name, text);
    pending_.push_back(&entry);
  }
  return entry;
}

void KernelCache::Launch(const Entry& kernel, int64_t groups, std::span<const Argument> arguments) {
  if (!kernel.compiled) CompilePending();
  ORTT_CHECK(groups <= INT32_MAX, "the tensors are too large for one launch");
  if (groups > 0) driver_->Launch(kernel.compiled, groups, arguments);
}

std::vector<std::string> KernelCache::Sources() {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> sources;
  for (const auto& [text, entry] : entries_) sources.push_back(entry.source);
  return sources;
}

void KernelCache::CompilePending() {
  const std::scoped_lock lock(mutex_);
  if (pending_.empty()) return;
  std::string source(Prelude());
  std::vector<std::string> names;
  for (const Entry* entry : pending_) {
    source += entry->source;
    names.push_back(entry->name);
  }
  const std::vector<void*> compiled = driver_->Compile(source, names);
  for (size_t index = 0; index < names.size(); ++index) pending_[index]->compiled = compiled[index];
  pending_.clear();
}

}  // namespace ortt::gpu
