#include "native/replay/bypass.h"

#include <algorithm>

namespace finegrad::python {
namespace {

// What one native op saves is about what a fallback loses on this many elements.
constexpr int64_t kElementsPerOp = 1000;
// An op on a device costs about as much as the host does for 16,000 elements.
constexpr int64_t kTransfersPerElement = 16;
constexpr int64_t kFewestElements = int64_t{1} << 16;
constexpr int64_t kShortestPause = 16;
constexpr int64_t kLongestPause = 256;

}  // namespace

Bypass::Trial::~Trial() {
  const int64_t ops = tally.objects - before_.objects;
  const int64_t transferred =
      (tally.transferred_elements - before_.transferred_elements) / kTransfersPerElement;
  const int64_t elements = tally.fallback_elements - before_.fallback_elements + transferred;
  bypass_.is_for_transfers_ = 2 * transferred > elements;
  const bool loses = elements >= std::max(kFewestElements, kElementsPerOp * ops);
  bypass_.has_looped_ = bypass_.has_looped_ || (!loses && ops >= kOpsOfALoop);
  bypass_.pause_ = loses && !bypass_.has_looped_
                       ? std::clamp(2 * bypass_.pause_, kShortestPause, kLongestPause)
                       : 0;
  bypass_.calls_ = 0;
}

const Reason& Bypass::reason() const {
  static const Reason few_large_ops =
      because("most of its work is in a few large ops that only PyTorch has",
              "Decorate only the functions that loop over small ops.");
  static const Reason on_a_device =
      because("it has a few large ops, which are faster on their device as they are",
              few_large_ops->remedy);
  return is_for_transfers_ ? on_a_device : few_large_ops;
}

}  // namespace finegrad::python
