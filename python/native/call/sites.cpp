// Names the place in Python that an op comes from, for the planner and for its reports.
#include <nanobind/stl/string.h>

#include <unordered_map>

#include "native/call/frames.h"
#include "native/call/state.h"

#include "finegrad/trace/portable.h"
#include "native/call/module_calls.h"

namespace finegrad::python {
namespace {

// Deeper callers are left out, which bounds the cost and lets the levels of a recursion batch.
constexpr int kDepth = 12;
constexpr size_t kMostPlaces = size_t{1} << 16;

constexpr size_t kMostModules = 8;

struct Place {
  std::string line;
  std::vector<const void*> modules = {};
};
std::unordered_map<uint32_t, Place> places;

// The frames of the running body.
template <class F>
void for_each_frame(const F& f) {
  const PyFrameObject* entry = active == nullptr ? nullptr : active->entry;
  int depth = 0;
  walk_frames([&](PyFrameObject* frame, PyCodeObject* code) {
    return frame != entry && depth++ < kDepth && f(frame, code);
  });
}

// The innermost line outside PyTorch and finegrad.
std::string current_place() {
  static const auto library = nb::cast<std::string>(pytorch.module.attr("FOLDER"));
  static const auto own = nb::cast<std::string>(pytorch.module.attr("OWN_FOLDER"));
  std::string place;
  for_each_frame([&](PyFrameObject* frame, PyCodeObject* code) {
    nb::try_cast(nb::handle(code->co_filename), place);
    place += ":" + std::to_string(PyFrame_GetLineNumber(frame));
    return place.starts_with(library) || place.starts_with(own);
  });
  return place;
}

}  // namespace

void mark_site() {
  if (!modes.grad_enabled) ++Portable::stopped_gradients;
  uint64_t site = 0;
  for_each_frame([&](PyFrameObject* frame, const PyCodeObject* code) {
    site = hash_mix(hash_mix(site, reinterpret_cast<uintptr_t>(code)), instruction_of(frame));
    return true;
  });
  set_site(site);
  auto place = places.find(static_cast<uint32_t>(site));
  if (place == places.end()) {
    if (places.size() == kMostPlaces) places.clear();
    place = places.emplace(static_cast<uint32_t>(site), Place{current_place()}).first;
  }
  if (running_modules == nullptr) return;
  std::vector<const void*>& modules = place->second.modules;
  const void* module = attributes_of(running_modules->module);
  if (std::ranges::find(modules, module) != modules.end()) return;
  if (modules.size() == kMostModules) modules.erase(modules.begin());
  modules.push_back(module);
}

std::span<const void* const> modules_at_site(uint32_t site) {
  const auto found = places.find(site);
  return found == places.end() ? std::span<const void* const>() : found->second.modules;
}

std::string describe_site(uint64_t site) {
  const auto found = places.find(static_cast<uint32_t>(site));
  return found == places.end() ? "" : found->second.line;
}

}  // namespace finegrad::python
