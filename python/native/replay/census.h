// The census: which lines of Python ran during a call.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "native/replay/reason.h"
#include "native/replay/trust.h"

namespace finegrad::python {

// "file:line"
std::string place_of(PyCodeObject* code, int line);

class Census {
 public:
  struct Code {
    nb::object object;
    Author author = Author::User;
    std::vector<bool> lines;  // counted from its first

    PyCodeObject* get() const { return reinterpret_cast<PyCodeObject*>(object.ptr()); }
    // Instructions that belong to no line count as run.
    bool ran(int line) const;
  };

  const std::unordered_map<PyObject*, Code>& codes() const { return codes_; }
  bool ran_user_code() const;
  bool covers(const Census& other) const;
  void add(const Census& other);

 private:
  friend class CensusTaker;
  std::unordered_map<PyObject*, Code> codes_;
};

// Why there is no census.
Reason watched_by_another();
Reason census_cut_short();

// Watches this thread from construction until `finish` or destruction. The cycle collector pauses
// meanwhile, because the finalisers that it calls are no part of the body.
class CensusTaker {
 public:
  // Whether no debugger, profiler or other census watches this thread.
  static bool is_possible();
  // The same within a call for which that held, where a census may already be running. A census
  // within another counts for both.
  static bool can_nest();
  // Counts these lines as run, if a census is being taken.
  static void include(const std::shared_ptr<const Census>& census);

  // `alarm`, if given, is a message that is empty for now. Lazy numbers are settled before a line
  // runs that `expected` lacks, since nothing is known of what it will do with them.
  explicit CensusTaker(const std::string* alarm = nullptr, const Census* expected = nullptr);
  CensusTaker(const CensusTaker&) = delete;
  CensusTaker& operator=(const CensusTaker&) = delete;
  ~CensusTaker() { stop(); }

  // Null if the count was cut short: by an import, an `exec`, or another tracer.
  std::shared_ptr<Census> finish();
  // " at file:line" for the line of the project that was running when the alarm got its text.
  const std::string& alarm_place() const { return alarm_place_; }

 private:
  struct Line {
    const Census::Code* code;  // null if it is left out of the census
    int number;
  };

  static int on_event(PyObject*, PyFrameObject* frame, int event, PyObject*) noexcept;
  Census::Code* code_of(PyFrameObject* frame);
  Line note(PyFrameObject* frame);
  void notice(const Census::Code& code, int line);
  void locate_alarm();
  bool stop();

  std::shared_ptr<Census> census_ = std::make_shared<Census>();
  Census::Code* last_ = nullptr;
  std::vector<Line> stack_;
  CensusTaker* outer_;
  const Census* expected_;
  std::vector<std::shared_ptr<const Census>> included_;
  const std::string* alarm_;
  std::string alarm_place_;
  bool collector_paused_;
};

}  // namespace finegrad::python
