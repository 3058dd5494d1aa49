// Runs the user's code once for each slice, on several threads where it is known to be safe.
//
// Tensors' counts are not atomic, so code that reaches a tensor from outside must not run beside
// itself. A slice's path is the values that it has read from tensors so far, which decide its
// branches. The first slice to take a path runs alone, under a trace that notices other tensors and
// random numbers. Threads then follow only such paths: a slice that leaves them is stopped at the
// read, before the code behind it runs, and is started again later.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

namespace finegrad {

// While `is_tracing()`, it declares its own tensors to the recorder. It must have no effect before
// `confirm_slice`. `part` is below the number of threads, and no two share one.
using SliceTask = std::function<void(int64_t slice, int part)>;

// For a task whose user's code has returned. Stops it again, if that code caught the exception.
void confirm_slice();

// `paths` has each slice's path before the task, and gets those after it. Slice 0 runs first.
// If one reaches outside, or too many paths differ, gives up and returns the slices that are not
// done. Otherwise throws the exception of the first slice that threw, if any.
std::optional<std::vector<int64_t>> run_slices(std::span<uint64_t> paths, int threads,
                                               const SliceTask& task);

}  // namespace finegrad
