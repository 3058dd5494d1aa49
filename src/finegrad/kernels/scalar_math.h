// Arithmetic on single numbers that SIMD units lack, with PyTorch's results. Integers wrap and
// never trap: a zero divisor, which the Python binding rejects, gives zero.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

namespace finegrad::kernels {

// The type in which arithmetic on a `T` cannot overflow.
template <class T>
using Wrapping = typename std::conditional_t<std::is_integral_v<T> && std::is_signed_v<T>,
                                             std::make_unsigned<T>, std::type_identity<T>>::type;

// A float that an integer cannot hold becomes its lowest value, as on x86.
template <class To, class From>
To convert(From x) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> && std::is_signed_v<To>) {
    constexpr auto kLowest = static_cast<From>(std::numeric_limits<To>::min());
    return static_cast<To>(std::abs(x) < -kLowest ? x : kLowest);
  } else {
    return static_cast<To>(x);
  }
}

template <class T>
T trunc_quotient(T x, T y) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::trunc(x / y);
  } else {
    if (y == -1) return static_cast<T>(-static_cast<Wrapping<T>>(x));
    return y == 0 ? 0 : x / y;
  }
}

// Has the sign of `x`.
template <class T>
T trunc_remainder(T x, T y) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::fmod(x, y);
  } else {
    return y == 0 || y == -1 ? 0 : x % y;
  }
}

// Whether a division by `y` that left `rest` was rounded up.
template <class T>
bool rounded_up(T rest, T y) {
  return rest != 0 && (rest < 0) != (y < 0);
}

// Has the sign of `y`.
template <class T>
T floor_remainder(T x, T y) {
  const T rest = trunc_remainder(x, y);
  return rounded_up(rest, y) ? rest + y : rest;
}

// Agrees with floor_remainder, which floor(x / y) does not when the division rounds to an integer.
template <class T>
T floor_quotient(T x, T y) {
  const T rest = trunc_remainder(x, y);
  const T excess = rounded_up(rest, y) ? 1 : 0;
  if constexpr (std::is_floating_point_v<T>) {
    if (y == 0) return x / y;
    const T nearly = (x - rest) / y - excess;
    if (nearly == 0) return std::copysign(T{0}, x / y);
    const T below = std::floor(nearly);
    return nearly - below > T{0.5} ? below + 1 : below;
  } else {
    return trunc_quotient(x, y) - excess;
  }
}

// A negative exponent gives the true power rounded towards zero, and zero for a zero base.
template <class T>
T integer_power(T base, T exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  Wrapping<T> power = 1;
  auto square = static_cast<Wrapping<T>>(base);
  for (auto bits = static_cast<Wrapping<T>>(exponent); bits != 0; bits >>= 1) {
    if ((bits & 1) != 0) power *= square;
    square *= square;
  }
  return static_cast<T>(power);
}

}  // namespace finegrad::kernels
