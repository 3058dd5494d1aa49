// Short lists of sizes, strides or dimension numbers, held inline.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>
#include <string_view>

namespace finegrad {

inline constexpr int kMaxRank = 8;

class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  Dims(std::span<const int64_t> values) {
    for (const int64_t value : values) push_back(value);
  }
  static Dims filled(int count, int64_t value) {
    Dims dims;
    for (int i = 0; i < count; ++i) dims.push_back(value);
    return dims;
  }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t operator[](int64_t i) const { return values_[i]; }
  int64_t& operator[](int64_t i) { return values_[i]; }
  int64_t back() const { return values_[size_ - 1]; }
  const int64_t* begin() const { return values_; }
  const int64_t* end() const { return values_ + size_; }
  int64_t* begin() { return values_; }
  int64_t* end() { return values_ + size_; }

  // These two throw past kMaxRank.
  void push_back(int64_t value) {
    if (size_ == kMaxRank) too_many();
    values_[size_++] = value;
  }
  void insert(int at, int64_t value) {
    push_back(value);
    std::rotate(begin() + at, end() - 1, end());
  }
  void erase(int at) {
    for (int i = at + 1; i < size_; ++i) values_[i - 1] = values_[i];
    --size_;
  }

  bool operator==(const Dims& other) const {
    if (size_ != other.size_) return false;
    for (int i = 0; i < size_; ++i) {
      if (values_[i] != other.values_[i]) return false;
    }
    return true;
  }

 private:
  [[noreturn]] static void too_many();

  int size_ = 0;
  int64_t values_[kMaxRank] = {};
};

std::ostream& operator<<(std::ostream& out, const Dims& dims);

// `dim` counted from the front. A scalar has the dimensions 0 and -1. Throws IndexError.
int wrap_dim(std::string_view op, int64_t dim, int rank);

// The shape to which both stretch. Throws if there is none.
Dims broadcast_shapes(std::string_view op, const Dims& a, const Dims& b);

// Whether `from` stretches to `to`.
bool broadcasts_to(const Dims& from, const Dims& to);

}  // namespace finegrad
