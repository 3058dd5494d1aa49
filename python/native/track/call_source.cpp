#include "native/track/call_source.h"

#include "native/call/module_calls.h"
#include "native/call/state.h"
#include "native/track/tracker.h"

namespace finegrad::python {
namespace {

// Python that the tracker runs in the middle of a body must reach neither finegrad's ops nor the
// census of the body's code.
class Aside {
 public:
  Aside() { ++thread_->tracing; }
  Aside(const Aside&) = delete;
  Aside& operator=(const Aside&) = delete;
  ~Aside() { --thread_->tracing; }

 private:
  PyThreadState* thread_ = PyThreadState_Get();
  Quiet quiet_;
  Unobserved unobserved_;
};

}  // namespace

void CallSource::enter() { caller_ = tracker_.frames.look().module; }

track::Text CallSource::running_module() {
  if (running_modules == nullptr) return caller_;
  const track::Text known = tracker_.frames.paths.find(running_modules->module);
  if (known != track::kNone) return known;
  std::vector<PyObject*> modules;
  for (const RunningModule* call = running_modules; call != nullptr; call = call->outer) {
    modules.push_back(call->module);
  }
  const Aside aside;
  return tracker_.frames.look(modules).module;
}

// Several modules may share a place, as the layers of a Sequential do, and a step outside all may
// have taken in the end of one.
track::Text CallSource::module_at(uint32_t place) {
  const std::span<const void* const> modules = modules_at_site(place);
  if (modules.empty() && caller_ != 0) return caller_;
  track::Text found = track::kInferred;
  for (const void* module : modules) {
    const track::Text path = tracker_.frames.paths.find_by_attributes(module);
    if (path == track::kNone) continue;
    if (found != track::kInferred && path != found) return track::kInferred;
    found = path;
  }
  return found;
}

track::Id CallSource::lender_of(const Storage& storage) {
  const auto* loan = dynamic_cast<const Loan*>(storage.lender.get());
  if (loan == nullptr) return track::kNone;
  const Aside aside;
  track::Id id = track::kNone;
  const nb::handle tensor = loan->import != nullptr ? loan->import->real : loan->alias;
  tracker_.storages.for_each(tensor, {},
                             [&](const Storages::Entry& entry, nb::handle) { id = entry.id; });
  return id;
}

}  // namespace finegrad::python
