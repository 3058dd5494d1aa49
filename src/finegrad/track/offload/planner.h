// Chooses the saved activations that must move for a step to fit a budget.
#pragma once

#include "finegrad/track/offload/schedule.h"
#include "finegrad/track/report.h"

namespace finegrad::track {

// The most bytes of activations that were alive at once on the report's device.
int64_t activation_peak(const Report& report);

// `budget` is a limit on that peak. Throws ValueError, with the least budget that is possible, if
// it cannot be met.
Schedule plan_offload(const Report& report, int64_t budget);

// What it moves and what that gains, on one line.
std::string describe(const Schedule& schedule);

}  // namespace finegrad::track
