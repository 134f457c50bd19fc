// Libraries that are loaded at run time, so that one build serves machines with and without them.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace ortt::gpu {

// A library is never unloaded.
class Library {
 public:
  // Opens the first of `files` that the process has already loaded, or else the first that can be
  // loaded. If there is none, throws a kUnsupported error whose message starts with `need`.
  Library(const std::string& need, const std::vector<std::string>& files);

  void* Find(const char* symbol) const;

 private:
  void* handle_ = nullptr;
  std::string file_;
};

// A function in a library. It keeps its name for error messages.
template <typename Signature>
class Function {
 public:
  Function(const Library& library, const char* name)
      : pointer_(reinterpret_cast<Signature*>(library.Find(name))), name_(name) {}

  template <typename... Args>
  auto operator()(Args&&... args) const {
    return pointer_(std::forward<Args>(args)...);
  }

  const char* name() const { return name_; }

 private:
  Signature* pointer_;
  const char* name_;
};

}  // namespace ortt::gpu
