// A report's table and files.
#include "finegrad/track/show/show.h"

#include <nanobind/stl/string.h>

#include <sstream>

#include "finegrad/tensor/error.h"
#include "native/track/outputs.h"

namespace finegrad::python {

void bind_show(nanobind::module_& module) {
  module.def("report_table", [](const track::Report& report) {
    std::ostringstream table;
    table << report;
    return table.str();
  });
  module.def("save_report", [](const track::Report& report, const nanobind::bytes& path) {
    try {
      track::save(report, std::string(path.c_str(), path.size()));
    } catch (const ValueError&) {
      throw;
    } catch (const Error& error) {
      PyErr_SetString(PyExc_OSError, error.what());
      throw nanobind::python_error();
    }
  });
}

}  // namespace finegrad::python
