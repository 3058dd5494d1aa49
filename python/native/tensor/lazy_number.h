// Python numbers that stay in a trace: what `item()`, `int(x)` or `1 if a > b else -1` gives while
// a call is being recorded.
//
// A lazy number is an int64 or a float64 with Python's arithmetic. Any other use *settles* it: the
// trace gets a check of its value, and the object turns into a real int or float where it stands,
// so that no stand-in outlives the recording.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <unordered_set>

#include "finegrad/tape/tensor.h"
#include "finegrad/trace/tracing.h"

namespace finegrad::python {

namespace nb = nanobind;

// While it lives, this thread's present trace may have lazy numbers.
class LazyNumbers {
 public:
  LazyNumbers();
  LazyNumbers(const LazyNumbers&) = delete;
  LazyNumbers& operator=(const LazyNumbers&) = delete;
  // Those that are left become real without a check, since nothing in the trace has read them.
  ~LazyNumbers();

  // Settles the numbers of this thread's scope, which then makes no more.
  static void stop();
  static bool exist() { return current != nullptr && !current->live_.empty(); }
  static bool may_be_made() { return current != nullptr && current->is_open(); }

 private:
  friend struct LazyNumber;
  static inline constinit thread_local LazyNumbers* current = nullptr;

  bool is_open() const { return !stopped_ && recorder == recorder_; }

  LazyNumbers* outer_;
  Recorder* recorder_ = recorder;
  bool stopped_ = false;
  std::unordered_set<PyObject*> live_;
};

// For ints and for floats.
extern std::array<PyTypeObject*, 2> lazy_types;

inline bool is_lazy(PyObject* object) {
  return Py_TYPE(object) == lazy_types[0] || Py_TYPE(object) == lazy_types[1];
}

// The 0-d int64 or float64 behind a lazy number. Nothing ever writes it.
const Tensor& lazy_value(PyObject* number);

// The one element of `x` as a Python number, a lazy one where that is allowed.
nb::object number_from(const Tensor& x);

// What `tolist` gives, of lazy numbers. Null where those are not allowed.
nb::object lazy_list(const Tensor& x);

// Settles a lazy number, or those inside lists, tuples and slices.
void settle(PyObject* object);

}  // namespace finegrad::python
