// Lets code outside a call see the torch tensors that the call is about to write to.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>

namespace finegrad::python {

// If set, it is told of each such tensor before a call on this thread first writes to it.
inline constinit thread_local const std::function<void(nanobind::handle)>* write_observer = nullptr;

}  // namespace finegrad::python
