#include "native/replay/bypass.h"

#include <algorithm>

namespace finegrad::python {
namespace {

// What one native op saves is about what a fallback loses on this many elements.
constexpr int64_t kElementsPerOp = 1000;
constexpr int64_t kFewestElements = int64_t{1} << 16;
constexpr int64_t kOpsOfALoop = 256;
constexpr int64_t kShortestPause = 16;
constexpr int64_t kLongestPause = 256;

}  // namespace

Bypass::Trial::~Trial() {
  const int64_t ops = tally.objects - before_.objects;
  const int64_t elements = tally.fallback_elements - before_.fallback_elements;
  const bool loses = elements >= std::max(kFewestElements, kElementsPerOp * ops);
  bypass_.has_looped_ = bypass_.has_looped_ || (!loses && ops >= kOpsOfALoop);
  bypass_.pause_ = loses && !bypass_.has_looped_
                       ? std::clamp(2 * bypass_.pause_, kShortestPause, kLongestPause)
                       : 0;
  bypass_.calls_ = 0;
}

const Reason& Bypass::reason() {
  static const Reason few_large_ops =
      because("most of its work is in a few large ops that only PyTorch has",
              "Decorate only the functions that loop over small ops.");
  return few_large_ops;
}

}  // namespace finegrad::python
