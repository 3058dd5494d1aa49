#include "native/call/placement.h"

#include "native/call/device_settings.h"
#include "native/call/placed_ops.h"
#include "native/tensor/tally.h"

namespace finegrad::python {
namespace {

// No process maps an address with this bit, so a read of what is away faults on every machine.
// Addresses still overlap as those on the device do.
constexpr uintptr_t kAway = uintptr_t{1} << 55;

std::byte* away(const std::byte* address) {
  return reinterpret_cast<std::byte*>(reinterpret_cast<uintptr_t>(address) | kAway);
}

bool is_away(const Storage& storage) {
  const Loan* loan = remote_loan(storage);
  return loan != nullptr && !loan->copy;
}

void receive(Storage& storage, nb::handle copy) {
  remote_loan(storage)->copy = nb::borrow(copy);
  storage.data = memory_of(copy.ptr()).value().data;
}

}  // namespace

nb::handle devices(const char* name) {
  static const nb::handle module = nb::module_::import_("finegrad._call.transfers").release();
  static auto& keys = *new std::unordered_map<const char*, PyObject*>;
  PyObject*& key = keys[name];
  if (key == nullptr) key = own(PyUnicode_InternFromString(name)).release().ptr();
  return nb::getattr(module, key).ptr();  // which the module keeps
}

Placement::Placement(nb::object device, bool is_default)
    : device_(std::move(device)), is_default_(is_default) {
  ++placed_calls;
}

Placement::~Placement() {
  --placed_calls;
  mixed_calls -= is_mixed_ ? 1 : 0;
}

bool Placement::adopt(nb::handle device) {
  State* state = nearest_call();
  if (state == nullptr) return false;
  Imports& imports = state->imports;
  if (imports.placement) return device.equal(imports.placement->device());
  if (imports.stays_on_host || !is_true(devices("will_do")(device))) return false;
  imports.placement = std::make_shared<Placement>(nb::borrow(device), false);
  for (NativeTensor* object = state->live.first(); object != nullptr; object = object->next) {
    if (object->value.defined()) imports.placement->mark_on_host(object->value.storage());
  }
  return true;
}

void Placement::note_host_tensor() { mixed_calls += std::exchange(is_mixed_, true) ? 0 : 1; }

void Placement::mark_on_host(Storage& storage) {
  note_host_tensor();
  if (!storage.lender) storage.lender = std::make_unique<Mirrored>();
  auto* lender = dynamic_cast<Mirrored*>(storage.lender.get());
  if (lender != nullptr && remote_loan(storage) == nullptr) lender->is_on_host = true;
}

void Placement::fetch(Imports& imports, Import* newcomer) {
  const Quiet quiet;
  std::vector<Import*> wanted;
  if (newcomer != nullptr) wanted.push_back(newcomer);
  for (auto import = imports.all().rbegin(); import != imports.all().rend(); ++import) {
    if (is_away(*import->storage)) wanted.push_back(&*import);
    // Once a body runs, each is fetched as it comes.
    if (newcomer != nullptr && !imports.defers_fetching) break;
  }
  if (wanted.empty()) return;
  const bool is_judged = !imports.defers_fetching && wanted_place() == Place::Faster;
  nb::list tensors;
  for (const Import* import : wanted) tensors.append(import->loan().alias);
  if (!copies_)
    copies_ =
        devices("HostCopies")(device_, imports.expected ? imports.expected : nb::handle(Py_None));
  const nb::object copies = copies_.attr("of")(tensors, newcomer != nullptr);
  for (size_t i = 0; i < wanted.size(); ++i) {
    receive(*wanted[i]->storage, nb::object(copies[i]));
    wanted[i]->memory.data = wanted[i]->storage->data;
    if (is_judged) tally.transferred_elements += wanted[i]->storage->size;
  }
}

void Placement::write_back(Imports& imports) const {
  for (const Import& import : imports.all()) {
    Loan* loan = remote_loan(*import.storage);
    if (loan != nullptr && std::exchange(loan->is_newer, false))
      devices("overwrite")(loan->alias, loan->copy);
  }
}

nb::object Placement::twin_of(Storage& storage) {
  if (const Loan* loan = remote_loan(storage); loan != nullptr && !loan->is_newer)
    return loan->alias;
  auto& [held, twin] = twins_[&storage];
  if (!twin) {
    held = Ref(&storage);
    const Layout flat = Layout::contiguous({storage.size});
    twin = devices("upload")(export_tensor({Root::make(held), flat}), device_);
  }
  return twin;
}

void Placement::forget() {
  const nb::object copies = std::exchange(copies_, {});
  const auto dropped = std::exchange(twins_, {});
}

Placement* current_placement() {
  const State* state = placed_calls != 0 ? nearest_call() : nullptr;
  return state != nullptr ? state->imports.placement.get() : nullptr;
}

void resume_on(nb::handle device) {
  Imports& imports = own_call()->imports;
  imports.stays_on_host = !device;
  if (!device) return imports.placement.reset();
  if (!imports.placement || !device.equal(imports.placement->device()))
    imports.placement = std::make_shared<Placement>(nb::borrow(device), false);
}

void fetch_imports(Imports& imports) {
  imports.defers_fetching = false;
  if (imports.placement) imports.placement->fetch(imports);
}

void adopt_default_device(Imports& imports) {
  static const nb::handle mode_count = nb::getattr(pytorch.modes, "function_mode_count").release();
  if (!is_true(mode_count())) return;
  const Shut shut;
  nb::object device = devices("default_device")();
  if (!device.is_none()) imports.placement = std::make_shared<Placement>(device, true);
}

bool is_cpu(nb::handle real) { return nb::getattr(real, FINEGRAD_NAME("is_cpu")).is(Py_True); }

bool is_on_host(const Storage& storage) {
  if (const Mirror* mirror = mirror_of(storage))
    return mirror->is_on_host || is_on_host(mirror->original.storage());
  const auto* lender = dynamic_cast<const Mirrored*>(storage.lender.get());
  return lender != nullptr && lender->is_on_host;
}

Loan* remote_loan(const Storage& storage) {
  auto* loan = storage.lent ? dynamic_cast<Loan*>(storage.lender.get()) : nullptr;
  return loan != nullptr && !loan->is_on_host ? loan : nullptr;
}

std::optional<Memory> remote_memory_of(PyObject* real) {
  if (is_cpu(real)) return std::nullopt;
  std::optional<Memory> memory = memory_on_any_device(real);
  if (!memory || !Placement::adopt(nb::getattr(real, FINEGRAD_NAME("device")))) return std::nullopt;
  memory->data = away(memory->data);
  return memory;
}

Ref<Storage> borrow_remote(std::unique_ptr<Loan> loan) {
  const Memory memory = memory_on_any_device(loan->alias.ptr()).value();
  loan->is_on_host = false;
  return Storage::borrow(away(memory.data), memory.dtype, memory.layout->extent, std::move(loan));
}

Tensor borrow_gradient(nb::handle real) {
  const std::optional<Memory> memory = remote_memory_of(real.ptr());
  if (!memory) return {};
  nb::object alias = call_method(real, FINEGRAD_NAME("detach"));
  return {Root::make(borrow_remote(std::make_unique<Loan>(std::move(alias)))), memory->layout};
}

void fetch(std::span<Storage* const> storages) {
  const Quiet quiet;
  std::vector<Storage*> wanted;
  nb::list tensors;
  for (Storage* storage : storages) {
    if (!is_away(*storage)) continue;
    wanted.push_back(storage);
    tensors.append(remote_loan(*storage)->alias);
  }
  if (wanted.empty()) return;
  const nb::object copies = devices("download")(tensors);
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (is_away(*wanted[i])) receive(*wanted[i], nb::object(copies[i]));
  }
}

nb::object export_result(const Tensor& x) {
  Placement* placement = current_placement();
  if (placement == nullptr || is_on_host(x.storage())) return export_tensor(x);
  const Quiet quiet;
  return devices("window")(placement->twin_of(x.storage()), tuple_of(x.shape()),
                           tuple_of(x.strides()), x.offset());
}

}  // namespace finegrad::python
