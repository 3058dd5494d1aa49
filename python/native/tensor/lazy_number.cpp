// How a lazy number is made, and how it becomes a real one.
#include "native/tensor/lazy_number.h"

#include <cstring>

#include "finegrad/ops/create.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/views.h"
#include "native/tensor/lazy_object.h"
#include "native/tensor/python_api.h"

namespace finegrad::python {

std::array<PyTypeObject*, 2> lazy_types{};

namespace {

constexpr int kDeepest = 8;
constexpr int64_t kLongestList = 1 << 16;

static_assert(sizeof(LazyNumber) >= sizeof(PyLongObject) + sizeof(int64_t));

nb::object nested(const Tensor& values) {
  if (values.rank() == 0)
    return LazyNumber::make(values, is_floating(values.dtype()) ? 0 : LazyNumber::kUnknown);
  nb::list list;
  for (const Tensor& part : unbind(values)) list.append(nested(part));
  return list;
}

void settle_within(PyObject* object, int depth) {
  if (is_lazy(object)) return LazyNumber::of(object).settle();
  if (depth == 0) return;
  if (PySlice_Check(object)) {
    const auto* slice = reinterpret_cast<PySliceObject*>(object);
    for (PyObject* part : {slice->start, slice->stop, slice->step}) settle_within(part, 0);
  } else if (is_list_or_tuple(object)) {
    for (PyObject* item : items_of(object)) settle_within(item, depth - 1);
  }
}

}  // namespace

nb::object LazyNumber::make(Tensor value, double bound) {
  nb::object object = own(PyType_GenericAlloc(lazy_types[is_floating(value.dtype()) ? 1 : 0], 0));
  LazyNumber& self = of(object.ptr());
  new (&self.value) Tensor(std::move(value));
  self.bound = bound;
  self.scope = LazyNumbers::current;
  self.scope->live_.insert(object.ptr());
  return object;
}

void LazyNumber::end() {
  scope->live_.erase(&ob_base);
  value.~Tensor();
  Py_DECREF(Py_TYPE(&ob_base));
}

void LazyNumber::become_real() {
  const nb::object real = nb::steal(to_python(Scalar::load(value.view().data(), value.dtype())));
  const auto size = nb::cast<size_t>(real.attr("__sizeof__")());
  end();
  auto* body = reinterpret_cast<std::byte*>(&ob_base + 1);
  std::memset(body, 0, sizeof(LazyNumber) - sizeof(PyObject));
  std::memcpy(body, real.ptr() + 1, size - sizeof(PyObject));
#if PY_VERSION_HEX >= 0x030E0000
  // This bit marks the interpreter's own small ints, which are never freed.
  constexpr uintptr_t kImmortal = 4;
  if (PyLong_Check(real.ptr()))
    reinterpret_cast<PyLongObject*>(this)->long_value.lv_tag &= ~kImmortal;
#endif
  Py_SET_TYPE(&ob_base, Py_TYPE(real.ptr()));
}

// It may be read while its trace is paused, or by another thread.
void LazyNumber::settle() {
  const Untraced restores_the_recorder;
  recorder = scope->recorder_;
  mark_site();
  observe(value);
  become_real();
}

LazyNumbers::LazyNumbers() : outer_(std::exchange(current, this)) {}

LazyNumbers::~LazyNumbers() {
  const nb::error_scope pending;
  while (!live_.empty()) LazyNumber::of(*live_.begin()).become_real();
  current = outer_;
}

void LazyNumbers::stop() {
  if (current == nullptr) return;
  current->stopped_ = true;
  while (!current->live_.empty()) LazyNumber::of(*current->live_.begin()).settle();
}

const Tensor& lazy_value(PyObject* number) { return LazyNumber::of(number).value; }

nb::object number_from(const Tensor& x) {
  nb::object lazy =
      LazyNumbers::may_be_made() && x.numel() == 1 ? lazy_list(squeeze(detach(x))) : nb::object();
  return lazy ? lazy : nb::steal(to_python(x.scalar()));
}

nb::object lazy_list(const Tensor& x) {
  if (!LazyNumbers::may_be_made() || x.dtype() == DType::Bool || x.numel() > kLongestList)
    return {};
  const DType dtype = is_floating(x.dtype()) ? DType::Float64 : DType::Int64;
  return nested(x.dtype() == dtype ? clone(detach(x)) : to(detach(x), dtype));
}

void settle(PyObject* object) {
  if (is_lazy(object) || LazyNumbers::exist()) settle_within(object, kDeepest);
}

}  // namespace finegrad::python
