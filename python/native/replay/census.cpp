// Takes a census with a C trace hook. Lines, not just calls, so that a `print` or a `raise` in an
// arm that is not taken does not prevent replay.
#include "native/replay/census.h"

#include <frameobject.h>

#include <algorithm>
#include <utility>

#include "native/call/call.h"
#include "native/replay/lazy_recording.h"

namespace finegrad::python {
namespace {

thread_local CensusTaker* taker = nullptr;

// Whether a debugger, a coverage tool or a profiler has claimed its place in `sys.monitoring`.
bool is_monitored() {
#if PY_VERSION_HEX >= 0x030C0000
  constexpr int kTools = 3;
  static const nb::handle get_tool =
      nb::getattr(nb::module_::import_("sys").attr("monitoring"), "get_tool").release();
  for (int tool = 0; tool < kTools; ++tool) {
    if (!get_tool(tool).is_none()) return true;
  }
#endif
  return false;
}

}  // namespace

std::string place_of(PyCodeObject* code, int line) {
  return std::string(text_of(code->co_filename)) + ':' + std::to_string(line);
}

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
  return because("the body loads a module, calls `eval` or `exec`, or starts a debugger", kMoveOut);
}

bool CensusTaker::is_possible() { return taker == nullptr && can_nest() && !is_monitored(); }

// No hook is told of the lines that run inside another hook, as at a debugger's prompt.
bool CensusTaker::can_nest() {
  const PyThreadState* thread = PyThreadState_Get();
  return thread->c_tracefunc == (taker == nullptr ? nullptr : on_event) &&
         thread->c_profilefunc == nullptr && thread->tracing == 0;
}

void CensusTaker::include(const std::shared_ptr<const Census>& census) {
  if (taker == nullptr || std::ranges::count(taker->included_, census) != 0) return;
  taker->included_.push_back(census);
  taker->census_->add(*census);
}

CensusTaker::CensusTaker(const std::string* alarm, const Census* expected)
    : outer_(std::exchange(taker, this)),
      expected_(expected),
      alarm_(alarm),
      collector_paused_(PyGC_Disable() != 0) {
  if (outer_ == nullptr) PyEval_SetTrace(on_event, nullptr);
}

std::shared_ptr<Census> CensusTaker::finish() { return stop() ? census_ : nullptr; }

int CensusTaker::on_event(PyObject*, PyFrameObject* frame, int event, PyObject*) noexcept {
  CensusTaker& self = *taker;
  if (self.alarm_ != nullptr && !self.alarm_->empty()) self.locate_alarm();
  if (event == PyTrace_CALL) {
    self.stack_.push_back(self.note(frame));
  } else if (event == PyTrace_LINE && !self.stack_.empty()) {
    self.stack_.back() = self.note(frame);
  } else if (event == PyTrace_RETURN && !self.stack_.empty()) {
    self.stack_.pop_back();
  }
  return 0;
}

// A plan runs a fallback again in full, so what libraries do inside one needs no guard.
Census::Code* CensusTaker::code_of(PyFrameObject* frame) {
  PyCodeObject* code = PyFrame_GetCode(frame);
  const nb::object running = nb::steal(reinterpret_cast<PyObject*>(code));
  if (last_ != nullptr && last_->object.is(running) && Call::current() != nullptr) return last_;
  const nb::object object = nb::borrow(original_code(running.ptr()));
  if (Call::current() == nullptr) {
    const std::string_view file = text_of(code->co_filename);
    const bool is_generated = file == "<string>";  // such as the constructor of a named tuple
    if (is_generated || !is_project_file(file)) return nullptr;
  }
  const auto [entry, is_new] = census_->codes_.try_emplace(object.ptr());
  last_ = &entry->second;
  if (is_new) {
    last_->object = object;
    last_->author = author_of(code);
    notice(*last_, code->co_firstlineno);
    while (text_of(code->co_name) == "<module>" && taker != nullptr) taker->stop();
  }
  return last_;
}

CensusTaker::Line CensusTaker::note(PyFrameObject* frame) {
  Census::Code* code = code_of(frame);
  const int number = PyFrame_GetLineNumber(frame);
  const int index = code == nullptr ? 0 : number - code->get()->co_firstlineno;
  if (index > 0) {
    if (index >= std::ssize(code->lines)) code->lines.resize(index + 1);
    if (!code->lines[index]) notice(*code, number);
    code->lines[index] = true;
  }
  return {code, number};
}

void CensusTaker::notice(const Census::Code& code, int line) {
  if (expected_ == nullptr || code.author == Author::Finegrad) return;
  const auto known = expected_->codes().find(code.object.ptr());
  if (known == expected_->codes().end() || !known->second.ran(line)) LazyNumbers::stop();
}

void CensusTaker::locate_alarm() {
  alarm_ = nullptr;
  for (const auto& [code, number] : stack_) {
    if (code != nullptr && code->author == Author::User &&
        is_project_file(text_of(code->get()->co_filename))) {
      alarm_place_ = " at " + place_of(code->get(), number);
    }
  }
}

bool CensusTaker::stop() {
  if (taker != this) return false;
  const bool undisturbed = PyThreadState_Get()->c_tracefunc == on_event;
  taker = outer_;
  if (outer_ != nullptr) {
    outer_->census_->add(*census_);
  } else if (undisturbed) {
    const nb::error_scope pending;
    PyEval_SetTrace(nullptr, nullptr);
  }
  if (collector_paused_) PyGC_Enable();
  return undisturbed;
}

}  // namespace finegrad::python
