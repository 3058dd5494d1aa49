// A region under one state of Python: its guard, its paths, and the templates of their results.
#pragma once

#include "finegrad/region/region.h"
#include "native/call/regions.h"
#include "native/replay/result_template.h"
#include "native/replay/walk.h"

namespace finegrad::python {

class GuardedRegion {
 public:
  // One call that its guard has passed.
  struct Match {
    Bindings bindings;
    std::vector<Tensor> inputs;
  };

  struct Made {
    std::shared_ptr<GuardedRegion> region;  // without a path yet
    Match match;
    Reason refusal;
  };
  // For the present state, as far as the lines of `census` can reach it from `roots`.
  static Made make(const Census& census, const nb::object& roots, const Passes& passes);

  GuardedRegion(Survey survey, std::span<const Tensor> inputs, const Passes& passes);

  std::optional<Match> match(const nb::object& roots) const;
  // Null if the call leads off its paths.
  nb::object replay(const Match& match) const;

  struct Recorded {
    nb::object result;
    std::shared_ptr<Census> unforeseen;  // if lines ran that its census lacks
    Reason refusal;
    bool is_outdated = false;  // by the new paths of a region inside it
  };
  // Runs the body, and adds its path.
  Recorded record(const Match& match, const Census& census, bool is_lazy,
                  const RegionRunner::Body& body);

  const region::Region& paths() const { return paths_; }
  // For the cycle collector.
  int traverse(visitproc visit, void* argument) const;

 private:
  Reason find_impurity(const Match& match, const Census& ran) const;
  void add_path(region::PathRecorder& recorder, TemplateMaker& maker, Recorded& recorded);

  Survey survey_;  // without bindings, so that it keeps none of the user's objects alive
  region::Region paths_;
  std::vector<std::shared_ptr<const ResultTemplate>> templates_;  // by label
};

}  // namespace finegrad::python
