#include "native/call/capture.h"

#include <unordered_map>

#include "native/call/leaks.h"
#include "native/call/state.h"

namespace finegrad::python {
namespace {

// False if it may hold a history that finegrad cannot take.
bool find_natives(Call& call, PyObject* object, std::vector<NativeTensor*>& found, int depth) {
  if (is_tensor(object)) {
    if (is_native(unwrapped(object))) {
      found.push_back(as_native(object));
      return as_native(object)->value.defined();
    }
    return call.import(unwrapped(object)) != nullptr;
  }
  if (is_plain_value(object) || depth == 0) return is_plain_value(object);
  static const nb::handle trees = nb::module_::import_("finegrad._call.trees").release();
  const nb::object items =
      is_list_or_tuple(object) ? nb::borrow(object) : trees.attr("member_list")(nb::handle(object));
  if (items.is_none()) return false;
  return std::ranges::all_of(items_of(items.ptr()), [&](PyObject* item) {
    return find_natives(call, item, found, depth - 1);
  });
}

// Whether the tape is all of the history, and nothing of PyTorch's waits for a gradient.
bool is_whole_history(State& state) {
  if (state.encoded.first() != nullptr || state.encoded_inputs || state.imports.any_recorded())
    return false;
  const Quiet quiet;
  return std::ranges::all_of(state.imports.all(), [](const Import& import) {
    return !import.source || (!import.source->snapshot && !has_hooks(import.real));
  });
}

}  // namespace

bool has_hooks(nb::handle real) {
  return is_true(nb::getattr(real, FINEGRAD_NAME("_backward_hooks")));
}

void Capture::begin(State& state) {
  state.capture = this;
  if (wants_listing) listing.emplace(Recorder::Purpose::Listing);
}

void Capture::take(State& state, nb::handle result) {
  if (listing) listing->stop();
  std::vector<NativeTensor*> natives;
  has_device = state.imports.placement != nullptr;
  if (state.passive || has_device || !find_natives(*state.call, result.ptr(), natives, kNesting) ||
      !is_whole_history(state)) {
    state.capture = nullptr;
    return;
  }
  for (const Import& import : state.imports.all()) imports.push_back({import.real, import.value});
  // Views of one tensor stay that.
  std::unordered_map<const Root*, Ref<Root>> detached;
  for (NativeTensor* object : natives) {
    Tensor& value = object->value;
    if (!listing && !value.requires_grad()) continue;
    results.push_back({nb::borrow(as_object(object)), value});
    if (!value.requires_grad()) continue;
    Ref<Root>& root = detached[&value.root()];
    if (!root) root = Root::make(Ref(&value.storage()));
    value = Tensor(root, value.layout(), value.offset());
  }
  // A tensor that the body left elsewhere keeps its history, which is then a part of this tape.
  state.origin = Origin::Shared;
}

// A native object that stayed alive here would be searched for as a leak.
void Capture::finish(std::shared_ptr<Watches> saved_memory) {
  for (Taken& result : results) result.object = nb::borrow(unwrapped(result.object.ptr()));
  watches = std::move(saved_memory);
}

}  // namespace finegrad::python
