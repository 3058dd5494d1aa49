#include "finegrad/tensor/interrupts.h"

#include <cstdint>
#include <ctime>
#include <utility>

namespace finegrad {
namespace {

constexpr int kStepsBetweenClocks = 64;
constexpr int kTickBits = 25;  // of nanoseconds

void (*interrupt_check)() = nullptr;
constinit thread_local int64_t last_tick = 0;

}  // namespace

constinit thread_local int steps_until_interrupt_check = 0;

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void check_for_interrupt_if_due() {
  steps_until_interrupt_check = kStepsBetweenClocks;
  if (interrupt_check == nullptr) return;
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  const int64_t tick = (now.tv_sec * 1'000'000'000 + now.tv_nsec) >> kTickBits;
  if (std::exchange(last_tick, tick) != tick) interrupt_check();
}

}  // namespace finegrad
