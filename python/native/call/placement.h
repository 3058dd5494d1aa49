// The device of a call, and the tensors whose elements are there.
//
// A body runs on host copies. But a tensor on the device comes in without its elements, and so does
// the result of a plan that ran there: such a storage is *away*, and points nowhere until it is
// fetched. Bodies, sweeps and plans on the host fetch what they are about to read, in one transfer.
// So a replay on the device has the views, writes and histories of any other, and moves nothing.
#pragma once

#include "native/call/state.h"

namespace finegrad::python {

// An attribute of the module `finegrad._call.transfers`, by a string literal.
nb::handle devices(const char* name);

class Placement {
 public:
  Placement(nb::object device, bool is_default);
  Placement(const Placement&) = delete;
  Placement& operator=(const Placement&) = delete;
  ~Placement();

  // Gives this thread's call the device, unless it has another or may have none. All that the call
  // has made so far is then on the host.
  static bool adopt(nb::handle device);

  nb::handle device() const { return device_; }
  // Whether factories put their results there.
  bool is_default() const { return is_default_; }

  // Whether the call also has tensors on the CPU.
  bool is_mixed() const { return is_mixed_; }
  void note_host_tensor();
  void mark_on_host(Storage& storage);

  // Points the imports that are away at copies, which overlap as the tensors do.
  void fetch(Imports& imports, Import* newcomer = nullptr);
  // Gives the device what was written to the copies.
  void write_back(Imports& imports) const;
  // A flat tensor on the device with a storage's elements, the same until `forget`.
  nb::object twin_of(Storage& storage);
  // PyTorch may be about to change any tensor.
  void forget();

 private:
  nb::object device_;
  bool is_default_;
  bool is_mixed_ = false;
  nb::object copies_;  // a `finegrad._call.transfers.HostCopies`, from the first fetch on
  std::unordered_map<const Storage*, std::pair<Ref<Storage>, nb::object>> twins_;
};

// Of the nearest call; null if it has no device.
Placement* current_placement();
// Gives the call of a backward pass the device of the call that it differentiates, or none.
void resume_on(nb::handle device);
// Readies the call's imports for a body or a plan on the host.
void fetch_imports(Imports& imports);
// Gives a new call the default device, if there is one.
void adopt_default_device(Imports& imports);

bool is_cpu(nb::handle real);
bool is_on_host(const Storage& storage);
// The loan behind a storage whose elements are, or were, on the device; else null.
Loan* remote_loan(const Storage& storage);

// For a tensor on a device that this thread's call has or can adopt. The memory is away.
std::optional<Memory> remote_memory_of(PyObject* real);
// A storage that is away, for a tensor without history from its first element on.
Ref<Storage> borrow_remote(std::unique_ptr<Loan> loan);
// The same for a gradient. Undefined unless finegrad can hold it on the call's device.
Tensor borrow_gradient(nb::handle real);
// Each gets a copy of its own.
void fetch(std::span<Storage* const> storages);

// As `export_tensor`, but on the call's device unless the tensor is on the host.
nb::object export_result(const Tensor& x);

}  // namespace finegrad::python
