// Takes a census with a C trace hook. Lines, not just calls, so that a `print` or a `raise` in an
// arm that is not taken does not prevent replay.
#include "native/replay/census.h"

#include <frameobject.h>

#include <algorithm>
#include <utility>

namespace finegrad::python {
namespace {

thread_local CensusTaker* taker = nullptr;

}  // namespace

bool Census::Code::ran(int line) const {
  const int index = line - get()->co_firstlineno;
  return index <= 0 || (index < std::ssize(lines) && lines[index]);
}

bool Census::ran_user_code() const {
  return std::ranges::any_of(codes_,
                             [](const auto& entry) { return entry.second.author == Author::User; });
}

bool Census::covers(const Census& other) const {
  for (const auto& [key, theirs] : other.codes_) {
    if (theirs.author == Author::Finegrad) continue;
    const auto ours = codes_.find(key);
    if (ours == codes_.end() || ours->second.lines.size() < theirs.lines.size()) return false;
    for (size_t i = 0; i < theirs.lines.size(); ++i) {
      if (theirs.lines[i] && !ours->second.lines[i]) return false;
    }
  }
  return true;
}

void Census::add(const Census& other) {
  for (const auto& [key, theirs] : other.codes_) {
    std::vector<bool>& lines = codes_.try_emplace(key, theirs).first->second.lines;
    lines.resize(std::max(lines.size(), theirs.lines.size()));
    for (size_t i = 0; i < theirs.lines.size(); ++i) lines[i] = lines[i] || theirs.lines[i];
  }
}

Reason watched_by_another() {
  return because("a debugger, a profiler or a coverage tool is watching this thread",
                 "Calls are eager under it, so that it sees every line run.");
}

Reason census_cut_short() {
  return because("the body loads a module, calls `eval` or `exec`, or starts a debugger",
                 "Move that out of the decorated function.");
}

bool CensusTaker::is_possible() {
  const PyThreadState* thread = PyThreadState_Get();
  return taker == nullptr && thread->c_tracefunc == nullptr && thread->c_profilefunc == nullptr;
}

CensusTaker::CensusTaker() : collector_paused_(PyGC_Disable() != 0) {
  taker = this;
  PyEval_SetTrace(on_event, nullptr);
}

std::shared_ptr<Census> CensusTaker::finish() { return stop() ? census_ : nullptr; }

int CensusTaker::on_event(PyObject*, PyFrameObject* frame, int event, PyObject*) noexcept {
  if (event == PyTrace_LINE || event == PyTrace_CALL) taker->note(frame);
  return 0;
}

void CensusTaker::note(PyFrameObject* frame) {
  const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  if (last_ == nullptr || !last_->object.is(code)) {
    const auto [entry, is_new] = census_->codes_.try_emplace(code.ptr());
    last_ = &entry->second;
    if (is_new) {
      last_->object = code;
      last_->author = author_of(last_->get());
      if (text_of(last_->get()->co_name) == "<module>") {
        stop();
        return;
      }
    }
  }
  const int index = PyFrame_GetLineNumber(frame) - last_->get()->co_firstlineno;
  if (index <= 0) return;
  if (index >= std::ssize(last_->lines)) last_->lines.resize(index + 1);
  last_->lines[index] = true;
}

bool CensusTaker::stop() {
  if (taker != this) return false;
  const bool undisturbed = PyThreadState_Get()->c_tracefunc == on_event;
  if (undisturbed) {
    const nb::error_scope pending;
    PyEval_SetTrace(nullptr, nullptr);
  }
  taker = nullptr;
  if (collector_paused_) PyGC_Enable();
  return undisturbed;
}

}  // namespace finegrad::python
