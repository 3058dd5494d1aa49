// What Python does with a tracked report: shows it, and offloads by it.
#pragma once

#include <nanobind/nanobind.h>

namespace finegrad::python {

void bind_show(nanobind::module_& module);
void bind_offload(nanobind::module_& module);

// Counts the plans that are entered: see block_reuse.cpp. False if it can have no effect.
bool count_block_reusers(int change);

}  // namespace finegrad::python
