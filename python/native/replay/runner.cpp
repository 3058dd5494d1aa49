// Runs each call of a decorated function in the fastest way that is known to be right.
#include <vector>

#include "native/call/call.h"
#include "native/replay/ambient.h"
#include "native/replay/replay.h"

namespace finegrad::python {
namespace {

nb::object run_body(Call& call, nb::handle function, const nb::tuple& args,
                    const nb::dict& kwargs) {
  std::vector<PyObject*> values;
  nb::list names;
  for (const nb::handle value : args) values.push_back(value.ptr());
  for (const auto& [name, value] : kwargs) {
    names.append(name);
    values.push_back(value.ptr());
  }
  const nb::tuple keywords(names);
  return call.run(function,
                  {values.data(), args.size(), kwargs.size() == 0 ? nullptr : keywords.ptr()});
}

class Runner {
 public:
  nb::object call(nb::handle function, const nb::tuple& args, const nb::dict& kwargs) {
    if (Call::current() != nullptr) return function(*args, **kwargs);
    reason_ = obstacle(args, kwargs);
    native_ = !reason_;
    fallbacks_ = nb::dict();
    if (reason_) return function(*args, **kwargs);
    reason_ = because("no plan has been recorded");
    Call call;
    nb::object result = call.finish(run_body(call, function, args, kwargs));
    fallbacks_ = call.fallbacks();
    return result;
  }

  nb::dict report() const {
    nb::dict report;
    report["mode"] = "eager";
    report["reason"] = reason_ ? reason_->cause.c_str() : "it has not been called";
    report["native"] = native_;
    report["fallbacks"] = fallbacks_;
    return report;
  }

 private:
  Reason reason_;
  bool native_ = false;
  nb::dict fallbacks_;
};

}  // namespace

void bind_replay(nb::module_& module) {
  load_ambient();
  nb::class_<Runner>(module, "Runner")
      .def(
          "__init__", [](Runner* self, nb::handle) { new (self) Runner; }, nb::arg().none())
      .def("call", &Runner::call)
      .def("runs_natively",
           [](const Runner&, const nb::tuple& args, const nb::dict& kwargs) {
             return Call::current() == nullptr && !obstacle(args, kwargs);
           })
      .def("sibling", [](const Runner&) { return Runner(); })
      .def("report", &Runner::report);
}

}  // namespace finegrad::python
