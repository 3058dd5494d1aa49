// The life of a call, and which call each thread's native objects belong to.
#include "native/call/call.h"

#include <unistd.h>

#include "finegrad/tensor/interrupts.h"
#include "native/call/bystanders.h"
#include "native/call/capture.h"
#include "native/call/custom_function.h"
#include "native/call/doors.h"
#include "native/call/fallback.h"
#include "native/call/leaks.h"
#include "native/call/members.h"
#include "native/call/placement.h"
#include "native/tensor/lazy_number.h"

namespace finegrad::python {

constinit thread_local State* active = nullptr;

namespace {

constinit thread_local State* innermost = nullptr;

// The GIL guards these two. They are never destroyed, since a daemon thread may be in a body.
std::vector<State*>& open_calls = *new std::vector<State*>;
// Made by threads that a body set to work. Only a call that runs alone can tell that they are its.
ObjectList& orphans = *new ObjectList;

// Counts the times that the doors were opened. In between, no change of a thread's modes is seen.
uint64_t openings = 1;
constinit thread_local uint64_t modes_known_at = 0;
constinit thread_local bool has_plain_modes = true;

bool is_occupied(const State& state) {
  return state.busy > Busy::own_count || is_handing_over(&state);
}

void close_call(State& state) {
  if (!state.open) return;
  wait_while([&] { return is_occupied(state); });
  if (open_calls.size() == 1) state.live.take_all(orphans);
  std::erase(open_calls, &state);
  state.open = false;
  close_doors();
  // Inside a custom function only finegrad's mode changes, and a context there may copy it over.
  const Shut shut;
  if (!state.passive) pytorch.set_grad_enabled(modes.grad_enabled);
}

Import* find_or_add(State& state, PyObject* object) {
  if (is_handing_over(&state)) return nullptr;
  PyObject* real = unwrapped(object);
  if (Import* known = state.imports.find(real)) return known;
  if (state.passive || !is_real(real)) return nullptr;
  const Busy busy(state);
  Import* import = state.imports.add(real);
  if (import != nullptr) state.live.add(as_native(import->object.ptr()));
  return import;
}

// A parameter stays itself, since programs tell parameters apart by identity.
nb::object native_argument(Call& call, PyObject* value) {
  NativeTensor* object =
      nb::handle(value).type().is(pytorch.tensor_type) ? call.import(value) : nullptr;
  if (object == nullptr) return nb::borrow(value);
  if (object->dict == nullptr)
    object->dict = own(PyObject_GenericGetDict(value, nullptr)).release().ptr();
  return nb::borrow(as_object(object));
}

// Python handles signals on its main thread only, and another must not wait for the GIL here.
void run_signal_handlers() {
  if (gettid() != getpid()) return;
  const nb::gil_scoped_acquire gil;
  const Shut shut;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace

Quiet::Quiet() {
  if (innermost == nullptr) return;
  const Placement* placement = innermost->imports.placement.get();
  const bool has_device_mode = placement != nullptr && placement->is_default();
  if (!innermost->open && innermost->outer == nullptr && !has_device_mode) return;
  disabled_ = pytorch.disable_torch_function();
  call_method(disabled_, FINEGRAD_NAME("__enter__"));
}

Quiet::~Quiet() {
  if (!disabled_) return;
  const nb::error_scope pending;
  Py_XDECREF(PyObject_CallMethodNoArgs(disabled_.ptr(), FINEGRAD_NAME("__exit__").ptr()));
}

bool adopt_modes() {
  modes.grad_enabled = pytorch.is_grad_enabled().is(Py_True);
  return parse(pytorch.get_default_dtype().ptr(), modes.default_float);
}

void forget_modes() { modes_known_at = 0; }

bool is_in_plain_modes() {
  if (innermost != nullptr) return !innermost->passive;
  if (std::exchange(modes_known_at, openings) != openings) {
    has_plain_modes = true;  // for the ops of the question itself
    has_plain_modes = adopt_modes() && !is_true(pytorch.modes.attr("needs_pytorch")());
  }
  return has_plain_modes;
}

State* own_call() { return innermost; }

State* nearest_call() {
  return innermost != nullptr || open_calls.empty() ? innermost : open_calls.back();
}

void open_call(State& state) {
  if (state.open) return;
  mirror_tensor_members();
  open_doors();
  state.open = true;
  ++openings;
  state.entry = PyEval_GetFrame();
  open_calls.push_back(&state);
  // Bodies that run at the same time may pass native objects to each other.
  if (open_calls.size() == 1) return;
  for (State* other : open_calls) other->origin = Origin::Shared;
}

void hand_over_for(std::string_view reason, std::span<PyObject* const> operands) {
  refuse_replay(reason);
  LazyNumbers::stop();
  wait_while([] { return nearest_call() != nullptr && is_occupied(*nearest_call()); });
  const bool is_plain = may_run_natively();
  std::optional<Call> temporary;
  if (nearest_call() == nullptr) temporary.emplace();
  State& state = *nearest_call();
  if (open_calls.size() <= 1) state.live.take_all(orphans);
  for (PyObject* operand : operands) claim_objects(state, operand);
  state.origin = Origin::Shared;
  if (is_plain) return hand_over(state, /*body_continues=*/true);
  pytorch.modes.attr("outside_modes")(
      nb::cpp_function([&] { hand_over(state, /*body_continues=*/true); }));
}

Call::Call() : state_(std::make_unique<State>()) {
  if (bystanders != 0) dismiss_bystanders(this);
  state_->call = this;
  state_->outer_modes = modes;
  state_->passive = !adopt_modes();
  adopt_default_device(state_->imports);
  state_->outer = std::exchange(innermost, state_.get());
  state_->outer_active = std::exchange(active, state_->passive ? nullptr : state_.get());
}

Call::~Call() {
  // Only a call that an error has kept from finishing has anything left to do.
  if (state_->open || state_->imports.any_written()) {
    const nb::error_scope pending;
    const nb::object done = nb::steal(guarded([&] { return finish(nb::none()); }));
    if (!done) PyErr_WriteUnraisable(nullptr);
  }
  innermost = state_->outer;
  active = state_->outer_active;
  modes = state_->outer_modes;
  if (bystanders != 0) recall_bystanders(this);
}

Call* Call::current() { return active == nullptr ? nullptr : active->call; }

NativeTensor* Call::import(PyObject* real) {
  const Import* import = find_or_add(*state_, real);
  return import == nullptr ? nullptr : as_native(import->object.ptr());
}

nb::object Call::run(nb::handle function, const Arguments& arguments) {
  State& state = *state_;
  std::vector<nb::object> held;
  std::vector<PyObject*> values;
  state.imports.defers_fetching = true;
  state.holders.push_back(nb::borrow(function));
  for (PyObject* value : all_of(arguments)) {
    if (!is_tensor(value)) state.holders.push_back(nb::borrow(value));
    values.push_back(held.emplace_back(native_argument(*this, value)).ptr());
  }
  fetch_imports(state.imports);
  state.origin = is_tracing() ? Origin::Shared : Origin::Exclusive;
  open_call(state);
  try {
    nb::object result = call_with(function, {values.data(), arguments.count, arguments.keywords});
    close_call(state);
    return result;
  } catch (const nb::python_error&) {
    held.clear();
    state.capture = nullptr;
    close_call(state);
    hand_over(state, /*body_continues=*/false);
    replace_leaks(state, nb::none(), /*search_everywhere=*/false);
    throw;
  }
}

nb::object Call::finish(nb::object result) {
  State& state = *state_;
  close_call(state);
  if (!open_calls.empty()) claim_objects(state, result.ptr());
  if (state.capture != nullptr) state.capture->take(state, result);
  hand_over(state, /*body_continues=*/false);
  result = nb::borrow(unwrapped(result.ptr()));
  replace_leaks(state, result, /*search_everywhere=*/true);
  return result;
}

nb::dict Call::fallbacks() const { return state_->fallbacks; }

const Tensor* tensor_of(PyObject* object) {
  const bool native = is_native(object);
  if (native && as_native(object)->value.defined()) return &as_native(object)->value;
  if (!native && !is_real(object)) return nullptr;
  // A thread without a call takes torch tensors in only as operands beside native ones.
  State* state = innermost != nullptr || native ? active : nearest_call();
  const Import* import = state == nullptr ? nullptr : find_or_add(*state, object);
  return import == nullptr ? nullptr : &import->value;
}

bool is_tensor(PyObject* object) { return is_native(object) || is_real(object); }

void enlist(NativeTensor* object) {
  (innermost != nullptr ? innermost->live : orphans).add(object);
}

void bind_call(nb::module_& module) {
  set_interrupt_check(run_signal_handlers);
  load_pytorch();
  load_fallback();
  load_members();
  bind_graph(module);
  load_custom_functions();
  load_doors();
}

}  // namespace finegrad::python
