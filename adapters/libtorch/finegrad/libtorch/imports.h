// A call's arguments as finegrad's tensors, and the rules for writing to them.
#pragma once

#include "finegrad/libtorch/crossing.h"

namespace finegrad::libtorch {

class Imports {
 public:
  struct Import {
    size_t position;  // of its first argument
    Tensor value;
    Ref<Node> leaf;  // null unless it requires a gradient
    bool is_copy;    // its elements overlap, and each needs a gradient of its own

    bool was_written() const { return value.storage().version != 0; }
    bool has_new_history() const { return value.root().node != leaf; }
  };

  Imports(std::span<const Argument> arguments, bool records);

  // One for each argument.
  Tensors tensors() const;
  // One for each distinct tensor.
  std::span<const Import> all() const { return *imports_; }

 private:
  std::shared_ptr<std::vector<Import>> imports_ = std::make_shared<std::vector<Import>>();
  std::vector<std::optional<size_t>> import_of_;
};

}  // namespace finegrad::libtorch
