// Access by position to tensors that are stored by name.
#pragma once

#include "models/names.h"

namespace ortt {

// References to entries of maps of tensors. Each name is looked up once, so while this is in use,
// a map's entries may be assigned to, but the map must not be replaced or lose any of them.
class TensorRefs {
 public:
  TensorRefs() = default;
  TensorRefs(NamedTensors& tensors, const Names& names) {
    for (const std::string& name : names) Add(tensors.at(name));
  }

  void Add(Tensor& entry) { entries_.push_back(&entry); }

  Tensors Get() const {
    Tensors tensors;
    tensors.reserve(entries_.size());
    for (const Tensor* entry : entries_) tensors.push_back(*entry);
    return tensors;
  }

  void Set(Tensors tensors) const {
    for (size_t index = 0; index < entries_.size(); ++index)
      *entries_[index] = std::move(tensors.at(index));
  }

 private:
  std::vector<Tensor*> entries_;
};

}  // namespace ortt
