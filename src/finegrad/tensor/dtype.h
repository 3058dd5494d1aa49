// Element types, numbers that are not tensors, and PyTorch's rules for mixing them.
#pragma once

#include <concepts>
#include <cstdint>
#include <limits>
#include <string_view>

namespace finegrad {

// In order of promotion: the later of two holds the result of mixing them.
enum class DType : uint8_t { Bool, Int32, Int64, Float32, Float64 };
inline constexpr int kDTypeCount = 5;

constexpr bool is_floating(DType dtype) { return dtype >= DType::Float32; }
constexpr bool is_integer(DType dtype) { return dtype == DType::Int32 || dtype == DType::Int64; }

// 0 for bool, 1 for integers, 2 for floating point.
constexpr int category(DType dtype) { return is_floating(dtype) ? 2 : int{is_integer(dtype)}; }

constexpr int64_t size_of(DType dtype) { return (0x84841 >> (4 * static_cast<int>(dtype))) & 0xf; }

constexpr std::string_view name_of(DType dtype) {
  constexpr std::string_view kNames[] = {"bool", "int32", "int64", "float32", "float64"};
  return kNames[static_cast<int>(dtype)];
}

template <class T>
concept Element = std::same_as<T, bool> || std::same_as<T, int32_t> || std::same_as<T, int64_t> ||
                  std::same_as<T, float> || std::same_as<T, double>;

template <Element T>
inline constexpr DType dtype_of = std::same_as<T, bool>      ? DType::Bool
                                  : std::same_as<T, int32_t> ? DType::Int32
                                  : std::same_as<T, int64_t> ? DType::Int64
                                  : std::same_as<T, float>   ? DType::Float32
                                                             : DType::Float64;

// Calls `f` with a zero of the C++ type that `dtype` names.
template <class F>
decltype(auto) with_type(DType dtype, F&& f) {
  switch (dtype) {
    case DType::Float32:
      return f(float{});
    case DType::Float64:
      return f(double{});
    case DType::Int64:
      return f(int64_t{});
    case DType::Int32:
      return f(int32_t{});
    default:
      return f(bool{});
  }
}

// A plain number. Mixed with a tensor it decides the result's category, never its width.
class Scalar {
 public:
  constexpr Scalar(bool value) : dtype_(DType::Bool), integer_(value ? 1 : 0) {}
  template <std::integral T>
  constexpr Scalar(T value) : dtype_(DType::Int64), integer_(static_cast<int64_t>(value)) {}
  template <std::floating_point T>
  constexpr Scalar(T value) : dtype_(DType::Float64), real_(static_cast<double>(value)) {}

  // Bool, Int64 or Float64.
  constexpr DType dtype() const { return dtype_; }

  template <Element T>
  constexpr T as() const {
    if (dtype_ != DType::Float64) return static_cast<T>(integer_);
    if constexpr (std::signed_integral<T>) {
      // Out of range, C++ defines no conversion, and PyTorch gives the lowest integer on x86.
      constexpr T kLowest = std::numeric_limits<T>::min();
      constexpr auto kLimit = -static_cast<double>(kLowest);
      if (!(real_ >= -kLimit && real_ < kLimit)) return kLowest;
    }
    return static_cast<T>(real_);
  }

  static Scalar load(const void* from, DType dtype) {
    return with_type(dtype, [&]<class T>(T) { return Scalar(*static_cast<const T*>(from)); });
  }
  void store(void* to, DType dtype) const {
    with_type(dtype, [&]<class T>(T) { *static_cast<T*>(to) = as<T>(); });
  }

 private:
  DType dtype_;
  union {
    int64_t integer_;
    double real_;
  };
};

}  // namespace finegrad
