// What CUDA C++ takes for granted, so that the host's compiler accepts a kernel's text as it is.
// Threads run one at a time, which makes every update atomic.
#pragma once

#define __global__
#define memcpy __builtin_memcpy

struct Index {
  unsigned x;
};
static Index blockIdx, blockDim, threadIdx;

template <class T>
void atomicAdd(T* to, T value) {
  *to += value;
}
inline void atomicMax(int* to, int value) { *to = value > *to ? value : *to; }

#define UNARY(name)     \
  float name##f(float); \
  double name(double);
#define BINARY(name)           \
  float name##f(float, float); \
  double name(double, double);
// clang-format off
extern "C" {
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(cbrt) UNARY(ceil)
UNARY(cos) UNARY(cosh) UNARY(erf) UNARY(erfc) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(fabs)
UNARY(floor) UNARY(lgamma) UNARY(log) UNARY(log10) UNARY(log1p) UNARY(log2) UNARY(logb)
UNARY(nearbyint) UNARY(rint) UNARY(round) UNARY(sin) UNARY(sinh) UNARY(sqrt) UNARY(tan) UNARY(tanh)
UNARY(tgamma) UNARY(trunc)
BINARY(atan2) BINARY(copysign) BINARY(fdim) BINARY(fmax) BINARY(fmin) BINARY(fmod) BINARY(hypot)
BINARY(nextafter) BINARY(pow) BINARY(remainder)
}
// clang-format on

// What driver.cpp finds under a kernel's name and `_entry`.
struct Entry {
  unsigned long argument_bytes;
  void (*run)(const void* argument, unsigned blocks, unsigned threads);
};

// Odd blocks go first and threads go backwards, so a kernel that relies on their order fails.
template <class Argument, void (*kKernel)(Argument)>
void run_grid(const void* argument, unsigned blocks, unsigned threads) {
  blockDim.x = threads;
  for (unsigned parity = 2; parity-- > 0;) {
    for (blockIdx.x = parity; blockIdx.x < blocks; blockIdx.x += 2) {
      for (threadIdx.x = threads; threadIdx.x-- > 0;) kKernel(*(const Argument*)argument);
    }
  }
}

template <class Argument>
Argument argument_of(void (*)(Argument));

#define ENTRY(name)                        \
  extern "C" const Entry name##_entry = {  \
      sizeof(argument_of(finegrad::name)), \
      run_grid<decltype(argument_of(finegrad::name)), finegrad::name>};
