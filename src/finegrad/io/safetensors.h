// Files in the safetensors format, which PyTorch and most other frameworks read and write.
#pragma once

#include "finegrad/io/named_tensors.h"

namespace finegrad {

// Whatever fails or is interrupted, `path` holds either its old contents or all of the new.
void save_safetensors(const std::string& path, const NamedTensors& tensors);

// 16-bit floats become float32, and narrow integers int32. A file that is truncated or inconsistent
// is refused with the cause.
NamedTensors load_safetensors(const std::string& path);

}  // namespace finegrad
