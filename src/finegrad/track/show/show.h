// A report as people read it: in a terminal, or from a file.
#pragma once

#include <iosfwd>
#include <string>

#include "finegrad/track/report.h"

namespace finegrad::track {

// A table of bounded length: tensors by bytes x idle time, the peak, modules and slow loops.
std::ostream& operator<<(std::ostream& out, const Report& report);

// Writes a Chrome trace (.json), a row for each tensor (.csv) or a page (.html), by the extension.
// A file that is there is replaced only once the new one is whole.
void save(const Report& report, const std::string& path);

}  // namespace finegrad::track
