#include "finegrad/track/units.h"

#include <cmath>
#include <span>

namespace finegrad::track {
namespace {

// One decimal in all but the first unit, and two below `fine`. No locale has a say.
std::string scaled(int64_t count, double step, double fine,
                   std::span<const std::string_view> units) {
  auto value = static_cast<double>(count);
  size_t unit = 0;
  for (; value >= step - 0.05 && unit + 1 < units.size(); ++unit) value /= step;
  const int64_t parts = value < fine ? 100 : 10;
  const int64_t rounded = std::llround(value * static_cast<double>(parts));
  const std::string decimals = std::to_string(parts + rounded % parts).substr(1);
  const std::string number =
      unit == 0 ? std::to_string(count) : std::to_string(rounded / parts) + "." + decimals;
  return number + " " + std::string(units[unit]);
}

}  // namespace

std::string format_bytes(int64_t bytes) {
  constexpr std::string_view kUnits[] = {"B", "KiB", "MiB", "GiB", "TiB"};
  return scaled(bytes, 1024, 0, kUnits);
}

std::string format_time(int64_t nanoseconds) {
  constexpr std::string_view kUnits[] = {"ns", "us", "ms", "s"};
  return scaled(nanoseconds, 1000, 10, kUnits);
}

}  // namespace finegrad::track
