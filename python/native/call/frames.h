// Walks Python's stack.
#pragma once

#include <Python.h>
#include <frameobject.h>

namespace finegrad::python {

// The offset of the running instruction, in bytes.
inline int instruction_of(PyFrameObject* frame) {
#if PY_VERSION_HEX >= 0x030B0000
  return PyFrame_GetLasti(frame);
#else
  return frame->f_lasti * 2;
#endif
}

// Calls `f(frame, code)` from the running frame outwards, while it returns true.
template <class F>
void walk_frames(const F& f) {
  // A running frame keeps its code and its callers alive.
  for (PyFrameObject* frame = PyEval_GetFrame(); frame != nullptr;) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    Py_DECREF(code);
    if (!f(frame, code)) return;
    frame = PyFrame_GetBack(frame);
    Py_XDECREF(frame);
  }
}

}  // namespace finegrad::python
