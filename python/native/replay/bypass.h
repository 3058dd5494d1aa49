// Notices a function of a few large ops that finegrad lacks, and lets PyTorch have all of it.
//
// A fallback copies its tensors, and in a plan computes its result twice. A loop of small ops
// repays that many times over, but a function without one would only be slower. The same holds for
// the host copies of tensors on a device.
#pragma once

#include "native/replay/reason.h"
#include "native/tensor/tally.h"

namespace finegrad::python {

class Bypass {
 public:
  // Judges the call that runs during its life.
  class Trial {
   public:
    explicit Trial(Bypass& bypass) : bypass_(bypass) {}
    Trial(const Trial&) = delete;
    Trial& operator=(const Trial&) = delete;
    ~Trial();

   private:
    Bypass& bypass_;
    Tally before_ = tally;
  };

  const Reason& reason() const;

  // Whether the last trial found PyTorch faster.
  bool is_on() const { return pause_ != 0; }
  // Whether this call goes to PyTorch. Ever more rarely one does not, and is a new trial.
  bool takes_call() { return is_on() && ++calls_ % pause_ != 0; }

 private:
  int64_t pause_ = 0;  // calls from one trial to the next
  int64_t calls_ = 0;
  bool is_for_transfers_ = false;
  bool has_looped_ = false;  // after that no call may be left to PyTorch, as it could loop again
};

}  // namespace finegrad::python
