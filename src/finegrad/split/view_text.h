// A view of a tensor, written as the index or the method that gives it in PyTorch.
#pragma once

#include <string>

#include "finegrad/tensor/layout.h"

namespace finegrad {

// As in "[3, :].T", and empty for the tensor itself. `offset` counts from the tensor's first
// element. Leading dimensions along which the view only repeats are left to broadcasting.
std::string view_text(const Layout& tensor, const Layout& view, int64_t offset);

// As in "float32[2, 3]".
std::string type_text(DType dtype, const Layout& layout);

// As in "2, 3".
std::string list_text(const Dims& numbers);

}  // namespace finegrad
