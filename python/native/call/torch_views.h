// The torch tensors that a hand-over makes for native ones, with their aliasing.
#pragma once

#include "native/call/mirrors.h"
#include "native/call/pytorch.h"

namespace finegrad::python {

// Only memory of PyTorch's own can grow, so a result moves there if that is cheap and nothing else
// can tell. One that requires a gradient cannot be resized anyway.
nb::object export_resizable(const Tensor& x);

// `base` holds `base_value`, which has the storage of `value`.
nb::object view_of(nb::handle base, const Tensor& base_value, const Tensor& value);

// `base` holds the original of the mirror that `value` is a view of.
nb::object view_of_original(nb::handle base, const Mirror& mirror, const Tensor& value);

// `base` holds `source`, which `value` descends from. Null if PyTorch no longer takes `value` for a
// view of it, or if its place there is not known.
nb::object view_of_source(nb::handle base, const Tensor& source, const Tensor& value);

}  // namespace finegrad::python
