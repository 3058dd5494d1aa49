// The source for what runs inside a decorated function. It shares the tracker's log, so that a
// tensor has one record on both sides of the call.
#pragma once

#include "finegrad/track/source.h"
#include "native/track/support.h"

namespace finegrad::python {

class Tracker;

class CallSource final : public track::Source {
 public:
  CallSource(std::shared_ptr<track::Log> log, Tracker& tracker)
      : Source(std::move(log)), tracker_(tracker) {}

  // A call begins on this thread. Replays of it belong to the module that makes it.
  void enter();

 private:
  track::Text running_module() override;
  track::Text module_at(uint32_t place) override;
  track::Id lender_of(const Storage& storage) override;

  Tracker& tracker_;
  track::Text caller_ = 0;
};

}  // namespace finegrad::python
