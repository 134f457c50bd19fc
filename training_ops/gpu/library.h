// Libraries that are loaded at run time, so that one build serves machines with and without them.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace ortt::gpu {

// It stays loaded for the rest of the process.
class Library {
 public:
  // Takes the first of `files` that the process has loaded already, or else that it can load. If
  // there is none, throws an error of the kind kUnsupported that starts with `need`.
  Library(const std::string& need, const std::vector<std::string>& files);

  void* Find(const char* symbol) const;

 private:
  void* handle_ = nullptr;
  std::string file_;
};

// One of a library's functions, which knows its name for the sake of errors.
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
