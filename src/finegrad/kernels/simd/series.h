// The constants behind the vector functions, for each floating-point format. A Taylor series is cut
// where its next term is well below the last place on the reduced range.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>

namespace finegrad::kernels {

// Term i is sign * ratio^i / (first + i * step)!.
template <class T, size_t kTerms>
constexpr std::array<T, kTerms> factorial_series(int first, int step, double sign, double ratio) {
  std::array<T, kTerms> terms{};
  for (T& term : terms) {
    double factorial = 1;
    for (int i = 2; i <= first; ++i) factorial *= i;
    term = static_cast<T>(sign / factorial);
    first += step;
    sign *= ratio;
  }
  return terms;
}

template <class T, size_t kTerms>
constexpr std::array<T, kTerms> atanh_series() {
  std::array<T, kTerms> terms{};
  for (size_t i = 0; i < kTerms; ++i) terms[i] = T{2} / static_cast<T>(2 * i + 3);
  return terms;
}

template <class T, class Unsigned, size_t kExpTerms, size_t kAtanhTerms, size_t kTrigTerms>
struct FormatBase {
  using Bits = Unsigned;
  using Limits = std::numeric_limits<T>;
  static constexpr int kMantissa = Limits::digits - 1;
  static constexpr int kBias = Limits::max_exponent - 1;
  static constexpr Bits kMantissaMask = (Bits{1} << kMantissa) - 1;
  static constexpr T kInfinity = Limits::infinity();
  static constexpr T kNan = Limits::quiet_NaN();
  static constexpr T kEpsilon = Limits::epsilon();
  static constexpr T kSmallest = Limits::min();
  // From here on every number is an integer.
  static constexpr T kWhole = 1 / kEpsilon;
  // Adding this rounds a small number of either sign to an integer, held in the low bits.
  static constexpr T kShifter = kWhole + kWhole / 2;

  // (e^x - 1 - x) / x^2 in powers of x; then, in powers of x^2, (2 atanh x - 2x) / x^3,
  // (sin x - x) / x^3 and (cos x - 1) / x^2.
  static constexpr auto kExp = factorial_series<T, kExpTerms>(2, 1, 1, 1);
  static constexpr auto kAtanh = atanh_series<T, kAtanhTerms>();
  static constexpr auto kSin = factorial_series<T, kTrigTerms>(3, 2, -1, -1);
  static constexpr auto kCos = factorial_series<T, kTrigTerms + 1>(2, 2, -1, -1);
};

// Below kExpMin e^x is zero, and above kExpMax infinite. Up to kTrigMax the parts of kHalfPi are
// short enough to reduce an argument.
template <class T>
struct Format;

template <>
struct Format<float> : FormatBase<float, uint32_t, 6, 4, 4> {
  static constexpr float kExpMin = -104;
  static constexpr float kExpMax = 89;
  static constexpr float kTrigMax = 6000;
  static constexpr std::array<float, 2> kLn2 = {0x1.62e4p-1F, 0x1.7f7d1cp-20F};
  static constexpr std::array<float, 4> kHalfPi = {0x1.92p+0F, 0x1.fb4p-12F, 0x1.444p-24F,
                                                   0x1.68c234p-39F};
};

template <>
struct Format<double> : FormatBase<double, uint64_t, 12, 10, 8> {
  static constexpr double kExpMin = -746;
  static constexpr double kExpMax = 710;
  static constexpr double kTrigMax = 1e7;
  static constexpr std::array<double, 2> kLn2 = {0x1.62e42fefa2p-1, 0x1.9ef35793c7673p-41};
  static constexpr std::array<double, 4> kHalfPi = {0x1.921fb54p+0, 0x1.10b46118p-30,
                                                    0x1.313198ap-61, 0x1.701b839a25205p-92};
};

// Minimax fits, within 1e-8 of erf: erf(x) / x - 1 in powers of x^2 for x up to 1, and
// log(1 - erf(x)) in powers of x - 1 from there to 4.
inline constexpr std::array<float, 7> kErfNear = {0.128379166F,   -0.37612626F,   0.112835854F,
                                                  -0.026853811F,  0.00518832542F, -0.000801017333F,
                                                  7.85378797e-05F};
inline constexpr std::array<float, 7> kErfFar = {-1.84960556F,   -2.63896561F,   -0.843135357F,
                                                 -0.0414245464F, 0.00974933803F, -0.00171361503F,
                                                 0.000154231195F};

}  // namespace finegrad::kernels
