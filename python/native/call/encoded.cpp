#include "native/call/encoded.h"

namespace finegrad::python {

nb::object parts_of_input(PyObject* real) {
  State* state = own_call();
  const Quiet quiet;
  if (state == nullptr || !is_real(real) || memory_on_any_device(real)) return nb::none();
  if (!state->encoded_inputs) state->encoded_inputs = pytorch.module.attr("EncodedInputs")();
  return state->encoded_inputs.attr("add")(nb::handle(real));
}

PyObject* input_encoding(PyObject* real) {
  if (active == nullptr || !active->encoded_inputs || !is_tracing() || !is_real(real))
    return nullptr;
  const nb::object inputs = active->encoded_inputs;
  const Quiet quiet;
  const nb::object encoding = inputs.attr("encoding_of")(nb::handle(real));
  return encoding.is_none() ? nullptr : encoding.ptr();
}

}  // namespace finegrad::python
