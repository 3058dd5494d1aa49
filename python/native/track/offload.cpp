// The planner, the offloader and the mover, for finegrad._track.offload.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "finegrad/track/offload/mover.h"
#include "finegrad/track/offload/offloader.h"
#include "finegrad/track/offload/planner.h"
#include "native/tensor/python_api.h"
#include "native/track/outputs.h"

namespace finegrad::python {
namespace {

using namespace track;

// Leads to an object of finegrad._track.cargoes, whose methods have the same names.
class PythonCargo final : public Cargo {
 public:
  explicit PythonCargo(nb::object object) : object_(std::move(object)) {}

  const nb::object& object() const { return object_; }

  bool is_unshared() override { return is_true(call(FINEGRAD_NAME("is_unshared"))); }
  void start_out() override { call_for_room(FINEGRAD_NAME("start_out")); }
  void finish_out() override { call_for_room(FINEGRAD_NAME("finish_out")); }
  bool is_out() override { return is_true(call(FINEGRAD_NAME("is_out"))); }
  void cancel_out() override { call(FINEGRAD_NAME("cancel_out")); }
  void start_in() override { call(FINEGRAD_NAME("start_in")); }
  void finish_in() override { call(FINEGRAD_NAME("finish_in")); }

 private:
  nb::object call(nb::handle name) const { return call_method(object_, name); }

  void call_for_room(nb::handle name) const {
    try {
      call(name);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_RuntimeError)) throw;
      fail(nb::str(error.value()).c_str());
    }
  }

  nb::object object_;
};

std::byte* address_of(nb::handle storage) {
  return static_cast<std::byte*>(PyLong_AsVoidPtr(storage.attr("data_ptr")().ptr()));
}

// A parcel with the storage that the mover may be reading or filling, which must outlive it.
struct StorageParcel {
  StorageParcel(std::shared_ptr<Mover> mover, nb::handle from)
      : storage(nb::borrow(from)), parcel(std::move(mover), {address_of(from), nb::len(from)}) {}

  void fetch(nb::handle into) {
    parcel.fetch(address_of(into));
    storage = nb::borrow(into);
  }

  void wait() {
    {
      const nb::gil_scoped_release others_may_run;
      parcel.wait();
    }
    storage.reset();
  }

  nb::object storage;
  Parcel parcel;
};

void bind_planner(nb::module_& module) {
  module.def("activation_peak", activation_peak);
  nb::class_<Schedule>(module, "OffloadSchedule")
      .def("__init__", [](Schedule* self, const Report& report,
                          int64_t budget) { new (self) Schedule(plan_offload(report, budget)); })
      .def_ro("on_cpu", &Schedule::on_cpu)
      .def_ro("peak", &Schedule::peak)
      .def_ro("tensors", &Schedule::tensors)
      .def("__str__", describe);
}

void bind_offloader(nb::module_& module) {
  nb::class_<Ticket>(module, "OffloadTicket").def_prop_ro("cargo", [](const Ticket& ticket) {
    const auto* cargo = static_cast<const PythonCargo*>(ticket.cargo());
    return cargo != nullptr ? cargo->object() : nb::none();
  });
  nb::class_<Offloader>(module, "Offloader")
      .def("__init__",
           [](Offloader* self, const Schedule& schedule, const nb::callable& warn) {
             new (self) Offloader(schedule, [warn](const std::string& text) { warn(text); });
           })
      .def("restart", &Offloader::restart)
      .def(
          "on_save",
          [](Offloader& self, nb::handle storage, nb::handle make_cargo) {
            if (storage.is_none()) return self.on_save(nullptr, 0, nullptr);
            return self.on_save(storage.ptr(), static_cast<int64_t>(nb::len(storage)),
                                [&] { return std::make_unique<PythonCargo>(make_cargo(storage)); });
          },
          nb::arg().none(), nb::arg())
      .def("on_unpack", &Offloader::on_unpack)
      .def_prop_ro("moved_bytes", &Offloader::moved_bytes);
}

void bind_mover(nb::module_& module) {
  nb::class_<Mover>(module, "Mover")
      .def("__init__",
           [](Mover* self, const nb::bytes& directory) {
             new (self) Mover(std::string(directory.c_str(), directory.size()));
           })
      .def_prop_ro("is_in_memory", [](const Mover& self) { return self.file().is_in_memory(); });
  nb::class_<StorageParcel>(module, "Parcel")
      .def(nb::init<std::shared_ptr<Mover>, nb::handle>())
      .def("fetch", &StorageParcel::fetch)
      .def("is_done", [](const StorageParcel& self) { return self.parcel.is_done(); })
      .def("wait", &StorageParcel::wait);
}

}  // namespace

void bind_offload(nb::module_& module) {
  bind_planner(module);
  bind_offloader(module);
  bind_mover(module);
  module.def("count_block_reusers", count_block_reusers);
}

}  // namespace finegrad::python
