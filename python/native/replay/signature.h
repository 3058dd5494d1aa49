// A quick look at a call's arguments, which tells whether a call like it has been seen.
// It only picks the plans to try: their guards decide.
#pragma once

#include <cstdint>
#include <vector>

#include "native/replay/guarded_plan.h"

namespace finegrad::python {

class Signature {
 public:
  Signature() = default;
  Signature(Call& call, const Invocation& invocation);

  uint64_t key() const { return key_; }
  // Names what sets this call apart from `earlier`.
  Reason difference(const Signature& earlier, const Invocation& invocation) const;

 private:
  std::vector<uint64_t> arguments_;  // a hash of each
  uint64_t key_ = 0;
};

}  // namespace finegrad::python
