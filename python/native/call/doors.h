// The ways by which PyTorch's entry points lead to finegrad while a body runs.
#pragma once

namespace finegrad::python {

// Finds the entry points. It changes nothing.
void load_doors();

// Pushes this thread's TorchFunctionMode and, if no other thread has, swaps the entry points.
void open_doors();
// Undoes one `open_doors` of this thread.
void close_doors();

}  // namespace finegrad::python
