// The regions of one decorated function, and when each is worth recording or running.
#pragma once

#include <map>

#include "native/replay/guarded_region.h"

namespace finegrad::python {

class RegionCache final : public Regions {
 public:
  explicit RegionCache(const Passes& passes) : passes_(passes) {}

  std::shared_ptr<RegionRunner> find(nb::handle owner, Kind kind) override;

  // Whether a plan of the whole call is in prospect. If not, only regions that pay alone are used.
  void expect_a_plan(bool expected) { expects_a_plan_ = expected; }
  // Whether one of them branches on its data, so that a call may find a new path.
  bool may_grow() const;
  // Adds the lines behind the regions that a plan would use.
  void add_lines_to(Census& census) const;

  // The fields of a `RegionAccount`, for each that is not simply written out.
  nb::list report() const;
  // For the cycle collector.
  int traverse(visitproc visit, void* argument) const;

 private:
  class Entry;

  Passes passes_;
  bool expects_a_plan_ = true;
  // By the code's identity and whether its call has a device, which the code can ask.
  std::map<std::pair<std::pair<PyObject*, bool>, Kind>, std::shared_ptr<Entry>> entries_;
};

}  // namespace finegrad::python
