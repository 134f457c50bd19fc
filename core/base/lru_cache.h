// A small, thread-safe map that evicts the least recently used entry.
#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <mutex>
#include <utility>

namespace ortt {

// Look-up is a scan from the most recent entry, which a training loop hits at once.
template <typename Key, typename Value>
class LruCache {
 public:
  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  // Returns the value for `key`, calling `make()` outside the lock if there is none.
  template <typename Make>
  std::shared_ptr<const Value> GetOrMake(const Key& key, Make&& make) {
    std::unique_lock lock(mutex_);
    for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
      if (entry->first != key) continue;
      entries_.splice(entries_.begin(), entries_, entry);
      return entry->second;
    }
    lock.unlock();
    std::shared_ptr<const Value> value = make();
    lock.lock();
    entries_.emplace_front(key, value);
    if (entries_.size() <= capacity_) return value;
    const std::shared_ptr<const Value> oldest = std::move(entries_.back().second);
    entries_.pop_back();
    lock.unlock();  // Freeing a value may take other locks, such as Python's.
    return value;
  }

 private:
  size_t capacity_;
  std::mutex mutex_;
  std::list<std::pair<Key, std::shared_ptr<const Value>>> entries_;
};

}  // namespace ortt
