// A warning that PyTorch gives for a call which finegrad runs natively.
#pragma once

#include <cstdint>
#include <string>

namespace finegrad::python {

// Raises a UserWarning `level` frames up, now and at each replay of the call being traced. `text`
// lasts as long as the process.
void warn_as_pytorch(const std::string& text, int64_t level);

}  // namespace finegrad::python
