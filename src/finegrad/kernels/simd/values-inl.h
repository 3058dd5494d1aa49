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

// Contiguous elements, or one element repeated.
template <class T>
struct Operand {
  const T* data;
  bool uniform;

  HWY_INLINE Operand(const void* from, unsigned uniform_bit)
      : data(static_cast<const T*>(from)), uniform(uniform_bit != 0) {}

  template <class P>
  HWY_INLINE P at(int64_t i) const {
    return uniform ? P(*data) : P::load(data + i);
  }
};

}  // namespace finegrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
