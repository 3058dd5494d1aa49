// What a call keeps while it runs, and the scopes in which PyTorch runs instead of finegrad.
#pragma once

#include <thread>

#include "finegrad/tensor/flag.h"
#include "finegrad/trace/tracing.h"
#include "native/call/call.h"
#include "native/call/graph.h"
#include "native/call/imports.h"

namespace finegrad::python {

// Native objects chained through `next` and `link`. One that dies takes itself off.
class ObjectList {
 public:
  ObjectList() = default;
  ObjectList(const ObjectList&) = delete;
  ObjectList& operator=(const ObjectList&) = delete;
  ~ObjectList() {
    while (head_ != nullptr) remove(head_);
  }

  NativeTensor* first() const { return head_; }

  // Takes it from any other list.
  void add(NativeTensor* object) {
    if (object->link != nullptr) remove(object);
    object->next = head_;
    object->link = &head_;
    if (head_ != nullptr) head_->link = &object->next;
    head_ = object;
  }

  void take_all(ObjectList& other) {
    while (other.head_ != nullptr) add(other.head_);
  }

 private:
  static void remove(NativeTensor* object) {
    *object->link = object->next;
    if (object->next != nullptr) object->next->link = object->link;
    object->next = nullptr;
    object->link = nullptr;
  }

  NativeTensor* head_ = nullptr;
};

struct Capture;

struct State {
  Call* call = nullptr;
  State* outer = nullptr;  // on this thread
  State* outer_active = nullptr;
  Modes outer_modes;

  ObjectList live;     // with a value
  ObjectList encoded;  // of a dtype that finegrad lacks
  ObjectList retired;  // forwarding to a torch tensor
  Imports imports;
  std::vector<nb::object> holders;  // where the body may have left native objects
  Inheritance inherited;            // from the graph that this call differentiates
  nb::dict fallbacks;
  nb::object encoded_inputs;       // an `EncodedInputs`, once a guard has needed one
  Capture* capture = nullptr;      // unless a part of the history has gone to PyTorch
  PyFrameObject* entry = nullptr;  // the frame that opened the doors

  // PyTorch releases the GIL, so the threads of one body take turns: a hand-over starts once none
  // is in the middle of an op, and ops wait for its end.
  int busy = 0;
  std::thread::id handing_over;

  bool open = false;     // PyTorch's entry points lead to finegrad
  bool passive = false;  // the body has entered a mode that only PyTorch implements
  Origin origin = Origin::Shared;
};

// This thread's innermost call, or null.
State* own_call();
// The same or, for a thread that a body set to work, the newest call with open doors.
State* nearest_call();

// Makes PyTorch's entry points lead to finegrad on this thread, until the call finishes.
void open_call(State& state);

// Copies PyTorch's modes into finegrad's. False if finegrad lacks the default dtype.
bool adopt_modes();

// Makes a thread without a call ask PyTorch for its modes again before its next op.
void forget_modes();

// Gives every live native object a torch tensor with its history, to which it then forwards, and
// gives the imports their writes. Whatever the body uses afterwards is imported anew.
void hand_over(State& state, bool body_continues);

// The same in the middle of a body, for what only PyTorch can do. It prevents replay, for `reason`.
void hand_over_for(std::string_view reason, std::span<PyObject* const> operands = {});

// The torch tensor that a native object was made from or forwards to; anything else as it is.
inline PyObject* unwrapped(PyObject* object) {
  return is_native(object) && as_native(object)->real != nullptr ? as_native(object)->real : object;
}

// Whether another thread is in `hand_over`, during which native objects have no value.
inline bool is_handing_over(const State* state) {
  return state != nullptr && state->handing_over != std::thread::id() &&
         state->handing_over != std::this_thread::get_id();
}

// Lets other threads run for as long as `condition` holds.
template <class F>
void wait_while(const F& condition) {
  while (condition()) {
    const nb::gil_scoped_release released;
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

inline void await_hand_over() {
  wait_while([] { return is_handing_over(nearest_call()); });
}

// Keeps other threads from starting a hand-over until the end of a scope.
class Busy {
 public:
  explicit Busy(State& state) : state_(state) {
    ++state_.busy;
    ++own_count;
  }
  Busy(const Busy&) = delete;
  Busy& operator=(const Busy&) = delete;
  ~Busy() {
    --state_.busy;
    --own_count;
  }

  // A finaliser or a signal handler may run in such a scope, and must not wait for its end.
  static inline constinit thread_local int own_count = 0;

 private:
  State& state_;
};

// For running the user's ops in PyTorch, under finegrad's gradient mode.
class InPyTorch {
 public:
  InPyTorch() {
    if (shut_.was_active()) grad_mode_.emplace(modes.grad_enabled);
  }

 private:
  Shut shut_;
  std::optional<TorchGradMode> grad_mode_;
};

// For the bridge's own calls of PyTorch, which no `__torch_function__` should see.
class Quiet {
 public:
  Quiet();
  Quiet(const Quiet&) = delete;
  Quiet& operator=(const Quiet&) = delete;
  ~Quiet();

 private:
  Shut shut_;
  nb::object disabled_;
};

}  // namespace finegrad::python
