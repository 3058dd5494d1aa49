// Tensors cross by DLPack's C exchange interface, so nothing links to libtorch.
#include "native/call/pytorch.h"

#include "finegrad/tensor/observer.h"
#include "native/call/bystanders.h"

namespace finegrad::python {

PyTorch pytorch;

namespace {

// These four have the binary layout of DLPack 1.x.
struct DataType {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes = 1;
  bool operator==(const DataType&) const = default;
};
struct Description {
  void* data;
  int32_t device_type, device_id;
  int32_t rank;
  DataType dtype;
  const int64_t* sizes;
  const int64_t* strides;
  uint64_t byte_offset;
};
struct Managed {
  uint32_t major, minor;
  void* context;
  void (*deleter)(Managed*);
  uint64_t flags;
  Description description;
};
struct Exchange {
  uint32_t major, minor;
  void* previous;
  void* allocate;
  void* managed_from_object;
  int (*object_from_managed)(Managed*, void**);
  int (*describe)(void*, Description*);
};

constexpr int32_t kCpu = 1;
constexpr DataType kDataTypes[kDTypeCount] = {{6, 8}, {0, 32}, {0, 64}, {2, 32}, {2, 64}};

const Exchange* exchange = nullptr;

// What an exported tensor keeps alive.
struct Export {
  Managed managed;
  Ref<Storage> storage;
};

// PyTorch frees tensors on any thread, and the GIL guards finegrad's counts.
void release_export(Managed* managed) {
  if (Py_IsInitialized() == 0) return;
  const PyGILState_STATE gil = PyGILState_Ensure();
  delete static_cast<Export*>(managed->context);
  PyGILState_Release(gil);
}

nb::object export_memory(const Array& array, Storage* owner) {
  const LayoutData& layout = *array.layout;
  auto* held = new Export{{}, Ref(owner)};
  const Description description{array.data,
                                kCpu,
                                0,
                                layout.rank(),
                                kDataTypes[static_cast<int>(array.dtype)],
                                layout.sizes.begin(),
                                layout.strides.begin(),
                                0};
  held->managed = {exchange->major, exchange->minor, held, release_export, 0, description};
  void* object = nullptr;
  if (exchange->object_from_managed(&held->managed, &object) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(object));
}

std::optional<Memory> describe(PyObject* real, bool on_cpu) {
  const nb::handle type = nb::handle(real).type();
  if (!type.is(pytorch.tensor_type) && !type.is(pytorch.parameter_type)) return std::nullopt;
  Description found{};
  if (exchange->describe(real, &found) != 0) {
    PyErr_Clear();  // sparse, nested, batched and meta tensors have no strided memory
    return std::nullopt;
  }
  const DataType* kind = std::ranges::find(kDataTypes, found.dtype);
  if ((on_cpu && found.device_type != kCpu) || found.rank > kMaxRank ||
      kind == std::end(kDataTypes) || call_method(real, FINEGRAD_NAME("is_neg")).is(Py_True)) {
    return std::nullopt;
  }
  const auto rank = static_cast<size_t>(found.rank);
  Memory memory{static_cast<std::byte*>(found.data) + found.byte_offset,
                Layout(std::span(found.sizes, rank), std::span(found.strides, rank)),
                static_cast<DType>(kind - kDataTypes)};
  const bool lacks_memory = found.data == nullptr && memory.layout->numel > 0;
  const bool misaligned = reinterpret_cast<uintptr_t>(memory.data) % size_of(memory.dtype) != 0;
  if (lacks_memory || misaligned) return std::nullopt;
  return memory;
}

}  // namespace

void load_pytorch() {
  pytorch.module = nb::module_::import_("finegrad._call.pytorch").release();
  pytorch.doors = nb::module_::import_("finegrad._call.doors").release();
  pytorch.engine = nb::module_::import_("finegrad._call.engine").release();
  pytorch.functions = nb::module_::import_("finegrad._call.functions").release();
  pytorch.members = nb::module_::import_("finegrad._call.members").release();
  pytorch.modes = nb::module_::import_("finegrad._call.modes").release();
  const auto find = [](const char* name) { return nb::getattr(pytorch.module, name).release(); };
  pytorch.tensor_type = find("Tensor");
  pytorch.parameter_type = find("Parameter");
  pytorch.is_grad_enabled = find("is_grad_enabled");
  pytorch.set_grad_enabled = find("set_grad_enabled");
  pytorch.get_default_dtype = find("get_default_dtype");
  pytorch.disable_torch_function = find("DisableTorchFunction");
  pytorch.increment_version = find("increment_version");
  pytorch.keeps_graph = nb::getattr(pytorch.engine, "keeps_graph").release();
  pytorch.runs_every_node = nb::getattr(pytorch.engine, "runs_every_node").release();
  exchange = static_cast<const Exchange*>(
      nb::borrow<nb::capsule>(find("exchange_api")).data("dlpack_exchange_api"));
}

int64_t version_of(nb::handle real) {
  if (call_method(real, FINEGRAD_NAME("is_inference")).is(Py_True)) return 0;
  return PyLong_AsLongLong(nb::getattr(real, FINEGRAD_NAME("_version")).ptr());
}

TorchGradMode::TorchGradMode(bool enabled) {
  if (pytorch.is_grad_enabled().is(Py_True) == enabled) return;
  pytorch.set_grad_enabled(enabled);
  before_ = enabled ? Py_False : Py_True;
}

TorchGradMode::~TorchGradMode() {
  if (before_ == nullptr) return;
  const nb::error_scope pending;
  Py_XDECREF(PyObject_CallOneArg(pytorch.set_grad_enabled.ptr(), before_));
}

std::optional<Memory> memory_of(PyObject* real) { return describe(real, true); }

std::optional<Memory> memory_on_any_device(PyObject* real) { return describe(real, false); }

nb::object export_tensor(const Tensor& x) {
  if (x.numel() > 0) {
    nb::object exported = export_memory(x.view().array(), &x.storage());
    if (observer != nullptr) note_export(exported, x.view());
    return exported;
  }
  // Memory of PyTorch's own can grow, which an empty tensor given as `out` must.
  return pytorch.module.attr("empty")(tuple_of(x.shape()), tuple_of(x.strides()),
                                      nb::steal(to_python(x.dtype())));
}

nb::object export_array(const Array& array) { return export_memory(array, nullptr); }

}  // namespace finegrad::python
