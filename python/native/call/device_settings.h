// The environment's say in where the plans of a call with a device run.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "finegrad/tensor/error.h"

namespace finegrad::python {

inline std::string_view setting(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

enum class Place : uint8_t { Faster, Device, Host };

inline Place wanted_place() {
  const std::string_view name = setting("FINEGRAD_PLACE");
  if (name.empty()) return Place::Faster;
  if (name == "device" || name == "host") return name == "host" ? Place::Host : Place::Device;
  fail<ValueError>("FINEGRAD_PLACE: expected 'device', 'host' or nothing, got '", name, "'.");
}

inline bool wants_kernels() {
  const std::string_view value = setting("FINEGRAD_KERNELS");
  if (value.empty() || value == "0" || value == "1") return value == "1";
  fail<ValueError>("FINEGRAD_KERNELS: expected '1', '0' or nothing, got '", value, "'.");
}

}  // namespace finegrad::python
