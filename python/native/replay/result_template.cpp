// Takes a result apart, and puts one like it together.
#include "native/replay/result_template.h"

#include <algorithm>

#include "finegrad/ops/join.h"
#include "native/call/encoded.h"
#include "native/tensor/lazy_number.h"

namespace finegrad::python {
namespace {

// A structure that contains itself ends here too.
constexpr int kDeepest = 200;

// Whether its attributes are all there is to an instance, and nothing notices its end.
bool is_record(PyTypeObject* type) {
  if (type == known().simple_namespace) return true;
  if (c_base(type) != &PyBaseObject_Type || !has_dict(type) || type->tp_finalize != nullptr) {
    return false;
  }
  // The size of a class is the number of slots that it adds.
  while (is_python_class(type) && Py_SIZE(type) == 0) type = type->tp_base;
  return type == &PyBaseObject_Type;
}

}  // namespace

std::vector<nb::object> ResultTemplate::build(const Bindings& bindings,
                                              const nb::tuple& outputs) const {
  std::array<nb::object, 2> numbers;
  for (size_t kind = 0; kind < numbers.size(); ++kind) {
    if (const std::optional<size_t> output = number_outputs_[kind]) {
      numbers[kind] = call_method(nb::object(outputs[*output]), FINEGRAD_NAME("tolist"));
    }
  }
  std::vector<nb::object> built;
  built.reserve(parts_.size());
  for (const Part& part : parts_) {
    if (part.kind == Part::Kind::Constant) {
      built.push_back(part.object);
    } else if (part.kind == Part::Kind::Binding) {
      built.push_back(bindings[part.index]);
    } else if (part.kind == Part::Kind::Output) {
      built.push_back(outputs[part.index]);
    } else if (part.kind == Part::Kind::Int || part.kind == Part::Kind::Float) {
      built.push_back(numbers[part.kind == Part::Kind::Float ? 1 : 0][part.index]);
    } else {
      built.push_back(build_container(part, built));
    }
  }
  return built;
}

bool ResultTemplate::is_like(const ResultTemplate& other) const {
  return std::ranges::equal(parts_, other.parts_, [](const Part& a, const Part& b) {
    return a.kind == b.kind && a.index == b.index && a.children == b.children &&
           same_value(a.object.ptr(), b.object.ptr());
  });
}

int ResultTemplate::traverse(visitproc visit, void* arg) const {
  for (const Part& part : parts_) Py_VISIT(part.object.ptr());
  return 0;
}

nb::object ResultTemplate::wrap_output(size_t index, Tensor value) const {
  const auto model = models_.find(index);
  return model == models_.end() ? wrapped(std::move(value))
                                : make_encoded(std::move(value), model->second);
}

nb::object ResultTemplate::model_of(size_t index) const {
  return models_.contains(index) ? models_.at(index) : nb::none();
}

// No constructor that is written in Python runs: what it did is part of the recording.
nb::object ResultTemplate::build_container(const Part& part, const std::vector<nb::object>& built) {
  PyTypeObject* type = as_type(part.object);
  if (part.kind == Part::Kind::Tuple || part.kind == Part::Kind::List) {
    nb::list items;
    for (const size_t child : part.children) items.append(built[child]);
    if (part.kind == Part::Kind::List) return nb::borrow(items);
    return own(c_base(type)->tp_new(type, nb::make_tuple(items).ptr(), nullptr));
  }
  nb::object object = own(c_base(type)->tp_new(type, nb::tuple().ptr(), nullptr));
  const nb::object entries =
      part.kind == Part::Kind::Dict ? object : own(PyObject_GenericGetDict(object.ptr(), nullptr));
  for (size_t i = 0; i < part.children.size(); i += 2) {
    entries[built[part.children[i]]] = built[part.children[i + 1]];
  }
  return object;
}

TemplateMaker::TemplateMaker(const StateGuard& guard, const Bindings& bindings)
    : bindings_(bindings) {
  for (size_t i = 0; i < bindings.size(); ++i) binding_numbers_[bindings[i].ptr()] = i;
  for (const nb::object& object : guard.kept()) {
    if (!is_value(object.ptr())) pinned_.insert(object.ptr());
  }
}

size_t TemplateMaker::add(nb::handle object, int depth) {
  if (refusal_) return 0;
  if (const auto known_part = part_numbers_.find(object.ptr()); known_part != part_numbers_.end()) {
    return known_part->second;
  }
  Part part = depth < kDeepest ? describe(object, depth + 1) : refuse("a structure without end");
  template_.parts_.push_back(std::move(part));
  return part_numbers_[object.ptr()] = template_.parts_.size() - 1;
}

TemplateMaker::Part TemplateMaker::describe(nb::handle handle, int depth) {
  PyObject* object = unswapped(handle.ptr());
  if (is_value(object) || pinned_.contains(object)) {
    return {Part::Kind::Constant, nb::borrow(object)};
  }
  if (is_lazy(object)) {
    const bool is_float = is_floating(lazy_value(object).dtype());
    std::vector<Tensor>& numbers = numbers_[is_float ? 1 : 0];
    numbers.push_back(lazy_value(object));
    return {is_float ? Part::Kind::Float : Part::Kind::Int, {}, numbers.size() - 1};
  }
  auto binding = binding_numbers_.find(object);
  if (binding == binding_numbers_.end() && is_native(object)) {
    binding = binding_numbers_.find(as_native(object)->real);
  }
  if (binding != binding_numbers_.end()) return {Part::Kind::Binding, {}, binding->second};
  if (is_native(object) && as_native(object)->value.defined()) {
    PyObject* attributes = as_native(object)->dict;
    if (attributes != nullptr && PyDict_GET_SIZE(attributes) > 0) {
      return refuse("a tensor with Python attributes");
    }
    outputs_.push_back(as_native(object)->value);
    return {Part::Kind::Output, {}, outputs_.size() - 1};
  }
  if (PyObject* encoding = takes_encoded_ ? encoding_of(object) : nullptr) {
    if (PyDict_GET_SIZE(as_native(object)->dict) > 1)
      return refuse("a tensor with Python attributes");
    template_.models_[outputs_.size()] = nb::borrow(as_native(object)->real);
    return describe(encoding, depth);
  }
  if (is_tensor(object)) return refuse("a tensor that PyTorch made and finegrad does not hold");

  PyTypeObject* type = Py_TYPE(object);
  Part part = {Part::Kind::Tuple, nb::borrow(nb::handle(type))};
  const bool is_known_type = !is_python_class(type) || pinned_.contains(part.object.ptr());
  if (type == &PyList_Type || (PyTuple_Check(object) && !has_dict(type) && is_known_type &&
                               judge_c_type(c_base(type)) == Verdict::Pure)) {
    if (type == &PyList_Type) part.kind = Part::Kind::List;
    for (PyObject* item : items_of(object)) part.children.push_back(add(item, depth));
    return part;
  }
  const bool is_dict = type == &PyDict_Type || type == &PyODict_Type;
  if (!is_dict && !(is_known_type && is_record(type))) {
    return refuse(std::string("a new `") + type->tp_name + '`');
  }
  part.kind = is_dict ? Part::Kind::Dict : Part::Kind::Instance;
  const nb::object entries =
      is_dict ? nb::borrow(object) : own(PyObject_GenericGetDict(object, nullptr));
  for (const nb::handle entry : entries.attr("items")()) {
    part.children.push_back(add(PyTuple_GET_ITEM(entry.ptr(), 0), depth));
    part.children.push_back(add(PyTuple_GET_ITEM(entry.ptr(), 1), depth));
  }
  return part;
}

std::span<const Tensor> TemplateMaker::outputs() {
  for (size_t kind = 0; kind < numbers_.size(); ++kind) {
    if (numbers_[kind].empty()) continue;
    template_.number_outputs_[kind] = outputs_.size();
    outputs_.push_back(stack(std::exchange(numbers_[kind], {})));
  }
  return outputs_;
}

bool TemplateMaker::holds_tensor(size_t index) const {
  const Part& part = template_.parts_[index];
  return part.kind == Part::Kind::Output ||
         (part.kind == Part::Kind::Binding && is_tensor(bindings_[part.index].ptr())) ||
         std::ranges::any_of(part.children, [&](size_t child) { return holds_tensor(child); });
}

TemplateMaker::Part TemplateMaker::refuse(const std::string& what) {
  if (!refusal_) {
    refusal_ = because("the call returns or stores " + what + ", which a replay cannot build",
                       "Use tensors, numbers, strings, tuples, lists, dicts or dataclasses.");
  }
  return {Part::Kind::Constant};
}

}  // namespace finegrad::python
