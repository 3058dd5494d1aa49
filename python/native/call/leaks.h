// Finds the native objects that outlive a body, and puts torch tensors in their places.
#pragma once

#include "native/call/state.h"

namespace finegrad::python {

// How deep in lists, tuples and dictionaries an argument or a result is looked into.
inline constexpr int kNesting = 8;

// Lists with this call the live native objects in `object`, whichever thread made them.
void claim_objects(State& state, PyObject* object, int depth = kNesting);

// Replaces, in place, the items that stand in for torch tensors.
void unwrap_items(PyObject* object, int depth = kNesting);

// Replaces the call's retired objects in `result`, then in what the body could reach, and with
// `search_everywhere` in all that the garbage collector knows. Those that remain, as in a suspended
// generator, go on forwarding to their torch tensors.
void replace_leaks(State& state, nb::handle result, bool search_everywhere);

}  // namespace finegrad::python
