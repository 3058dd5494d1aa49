// How a wrapped function shows in a log of libtorch's tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace finegrad::libtorch {

// Each call and each backward pass is one op of this name, in libtorch's profiler too.
inline constexpr std::string_view kCallName = "finegrad::call";

// Notes that the running op keeps `x` for its backward. Call the result when that reads it. Empty
// unless this thread is tracked.
std::function<void()> claim(const at::Tensor& x);

}  // namespace finegrad::libtorch
