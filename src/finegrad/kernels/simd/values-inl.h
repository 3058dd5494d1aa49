// The value column of the op table as functions of packs, and the operands that feed them.
#if defined(FINEGRAD_SIMD_VALUES) == defined(HWY_TARGET_TOGGLE)
#ifdef FINEGRAD_SIMD_VALUES
#undef FINEGRAD_SIMD_VALUES
#else
#define FINEGRAD_SIMD_VALUES
#endif

#include "finegrad/kernels/op.h"
#include "finegrad/kernels/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace finegrad::kernels::HWY_NAMESPACE {

// `of` gives a pack, or a mask for a test.
template <Op kOp>
struct Value;

template <>
struct Value<Op::Copy> {
  template <class P>
  static HWY_INLINE P of(P x) {
    return x;
  }
};

#define FINEGRAD_VALUE(Enum, value, ...)     \
  template <>                                \
  struct Value<Op::Enum> {                   \
    template <class P>                       \
    static HWY_INLINE auto of(__VA_ARGS__) { \
      return value;                          \
    }                                        \
  };
#define FINEGRAD_UNARY(Enum, name, domain, value, ...) FINEGRAD_VALUE(Enum, value, P x)
#define FINEGRAD_BINARY(Enum, name, domain, value, ...) FINEGRAD_VALUE(Enum, value, P x, P y)
#include "finegrad/kernels/op_table.inc"
#undef FINEGRAD_VALUE

// Contiguous elements, or one element repeated. A branch between the two would cost more than most
// ops, so both are read and joined by `or`: the one that is not meant is all zeros.
template <class T>
class Operand {
 public:
  HWY_INLINE Operand(const void* data, unsigned uniform)
      : row_(uniform != 0 ? kZeros : static_cast<const T*>(data)),
        index_mask_(uniform != 0 ? 0 : -1),
        repeated_(*(uniform != 0 ? static_cast<const T*>(data) : kZeros)) {}

  template <class P>
  HWY_INLINE P at(int64_t i) const {
    return P::load(row_ + (i & index_mask_)) | repeated_;
  }

 private:
  alignas(64) static constexpr T kZeros[kFull<T>] = {};

  const T* row_;
  int64_t index_mask_;
  T repeated_;
};

}  // namespace finegrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
