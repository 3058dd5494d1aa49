#include "native/call/torch_views.h"

#include "finegrad/autograd/view_set.h"
#include "finegrad/ops/views.h"
#include "native/call/placement.h"

namespace finegrad::python {
namespace {

nb::tuple geometry_of(const Layout& layout, int64_t offset) {
  return nb::make_tuple(tuple_of(layout->sizes), tuple_of(layout->strides), offset);
}

// The gradient of a view of a tensor whose elements overlap goes to the elements that it names.
nb::object steered(nb::object view, int64_t size, const nb::tuple& place,
                   const nb::tuple& base_place) {
  pytorch.engine.attr("steer_gradient")(view, size, place, base_place);
  return view;
}

}  // namespace

nb::object export_resizable(const Tensor& x) {
  constexpr int64_t kLargestMoved = 1 << 16;
  const bool moves = x.storage().refs == 1 && !x.storage().lent &&
                     x.layout()->covers(x.storage().size) && x.numel() <= kLargestMoved;
  const nb::object real = export_result(x);
  return moves && current_placement() == nullptr ? call_method(real, FINEGRAD_NAME("clone")) : real;
}

nb::object view_of(nb::handle base, const Tensor& base_value, const Tensor& value) {
  const auto start = nb::cast<int64_t>(call_method(base, FINEGRAD_NAME("storage_offset")));
  const int64_t delta = value.numel() == 0 ? 0 : value.offset() - base_value.offset();
  return base.attr(FINEGRAD_NAME("as_strided"))(*geometry_of(value.layout(), start + delta));
}

nb::object view_of_original(nb::handle base, const Mirror& mirror, const Tensor& value) {
  const nb::tuple all = geometry_of(mirror.layout, 0);
  const nb::tuple place = geometry_of(value.layout(), value.offset());
  const std::optional<Tensor> view = mirror.in_original(value);
  if (view) return steered(view_of(base, mirror.original, *view), mirror.copy->size, place, all);
  // Where no view has these elements, PyTorch has made a copy too.
  const nb::object copy = base.attr("new_empty_strided")(all[0], all[1]);
  return copy.attr("copy_")(base).attr("as_strided")(*place);
}

nb::object view_of_source(nb::handle base, const Tensor& source, const Tensor& value) {
  if (!source.layout()->may_overlap())
    return is_stale(value) ? nb::object() : view_of(base, source, value);
  if (!has_shadows(source) || is_stale(value)) return {};
  const Shadow& outer = source.lineage().shadows().back();
  const Shadow* inner = value.lineage().shadow_in(outer.anchor);
  if (inner == nullptr) return {};
  return steered(view_of(base, source, value), outer.anchor->dense_layout()->numel,
                 geometry_of(inner->layout, inner->offset),
                 geometry_of(outer.layout, outer.offset));
}

}  // namespace finegrad::python
