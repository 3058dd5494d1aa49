// One program as a listing that can stand in for `exec::run`.
#pragma once

#include "finegrad/export/listing.h"
#include "finegrad/plan/program.h"

namespace finegrad::exporting {

// For a program compiled under `Passes::portable`. The listing takes one vector for each input
// base, an arena as bytes. It gives the arena with its kept values, each output as a vector, and
// whether all checks held, which is None if there are none. It has no gradient.
Listing export_program(const plan::Program& program);

}  // namespace finegrad::exporting
