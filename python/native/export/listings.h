// A listing as the Python objects of `finegrad._export_listing`.
#pragma once

#include <nanobind/nanobind.h>

#include "finegrad/export/listing.h"

namespace finegrad::python {

nanobind::object to_python(const exporting::Listing& listing);

}  // namespace finegrad::python
