// Lets a host stop a long plan or sweep, as for Ctrl-C.
#pragma once

namespace finegrad {

// `check` is called every few hundredths of a second on any thread that does such work. It may
// throw anything but a `std::runtime_error`, which would only abandon a replay.
void set_interrupt_check(void (*check)());

void check_for_interrupt_if_due();
extern constinit thread_local int steps_until_interrupt_check;

// For each turn of a loop that may be long.
inline void allow_interrupt() {
  if (--steps_until_interrupt_check < 0) [[unlikely]]
    check_for_interrupt_if_due();
}

}  // namespace finegrad
