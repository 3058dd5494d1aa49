// Ties the rows of the op table to PyTorch's callables.
#include "native/ops/table.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <deque>

#include "finegrad/kernels/rows.h"
#include "native/ops/identity_map.h"
#include "native/ops/native_op.h"

namespace finegrad::python {
namespace {

std::deque<NativeOp> ops;
std::vector<EntryPoint> module_functions;
// Callable to position in `ops`. A dict, because a property's getter is a new but equal object at
// each use.
PyObject* positions = nullptr;
// The same for the very objects that are its keys.
IdentityMap<const NativeOp*>& by_identity = *new IdentityMap<const NativeOp*>;
// For the tests and the docs: each row's names in full, such as "Tensor.sum", and its signature.
std::vector<std::pair<std::vector<std::string>, std::string>> listing;

nb::object owner_named(std::string_view prefix) {
  nb::object torch = nb::module_::import_("torch");
  if (prefix == "torch") return torch;
  if (prefix == "F") return nb::module_::import_("torch.nn.functional");
  return torch.attr(std::string(prefix).c_str());
}

constexpr std::string_view kArithmetic[] = {"add", "sub", "mul", "div", "truediv", "eq",
                                            "ne",  "lt",  "le",  "gt",  "ge"};

// Under any of its spellings: `mul`, `mul_`, `__mul__`, `__rmul__`, `__imul__`.
bool is_arithmetic(std::string_view name) {
  if (name.starts_with("__")) name.remove_prefix(name[2] == 'r' || name[2] == 'i' ? 3 : 2);
  return std::ranges::count(kArithmetic, name.substr(0, name.find('_'))) != 0 &&
         name.find_first_not_of('_', name.find('_')) == std::string_view::npos;
}

NativeOp& op_for(nb::handle function, const std::string& name) {
  const auto known = nb::borrow<nb::dict>(positions);
  if (!known.contains(function)) {
    known[function] = ops.size();
    ops.push_back({name, is_arithmetic(name), {}});
    by_identity.add(function.ptr(), &ops.back());
  }
  return ops[nb::cast<size_t>(known[function])];
}

void attach(const std::string& prefix, const std::string& name, Row row) {
  nb::object owner = owner_named(prefix);
  nb::object function = nb::getattr(owner, name.c_str(), nb::none());
  if (Py_TYPE(function.ptr())->tp_descr_set != nullptr) function = function.attr("__get__");
  if (PyCallable_Check(function.ptr()) == 0 || !is_pytorchs(function)) return;
  if (row.trait == Trait::NamedTuple) {
    const std::string type = prefix == "linalg" ? "linalg_" + name : name;
    row.named_tuple = nb::getattr(owner_named("return_types"), type.c_str()).release().ptr();
  }
  NativeOp& op = op_for(function, name);
  op.rows.push_back(std::move(row));
  listing.back().first.push_back(prefix + "." + name);
  if (prefix == "Tensor") return;
  PyObject* key = own(PyUnicode_InternFromString(name.c_str())).release().ptr();
  const auto is_listed = [&](const EntryPoint& entry) {
    return entry.name == key && owner.is(entry.module);
  };
  if (std::ranges::none_of(module_functions, is_listed)) {
    module_functions.push_back({owner.release().ptr(), key, &op});
  }
}

}  // namespace

void add_row(std::string_view names, std::string_view signature, Body body, Trait trait) {
  const Signature parsed(signature);
  if (parsed.arity() != body.arity) throw std::logic_error("wrong arity: " + std::string(names));
  const Row row{parsed, body, trait, parsed.place_of("requires_grad"), parsed.place_of("inplace"),
                nullptr};
  Row in_place = row;
  in_place.trait = Trait::InPlace;
  listing.emplace_back().second = signature;
  for (const std::string_view spelling : split_text(names, ' ')) {
    const size_t dot = spelling.find('.');
    const bool bare = dot == std::string_view::npos;
    const std::string name(bare ? spelling : spelling.substr(dot + 1));
    if (dot != 0) attach(bare ? "torch" : std::string(spelling.substr(0, dot)), name, row);
    if (!bare && dot != 0) continue;
    attach("Tensor", name, row);
    if (trait == Trait::HasInPlace) attach("Tensor", name + "_", in_place);
  }
}

bool is_pytorchs(nb::handle function) {
  if (!PyFunction_Check(function.ptr())) return !nb::hasattr(function, "__dict__");
  const nb::object module = nb::getattr(function, "__globals__").attr("get")("__name__", "");
  const auto name = nb::cast<std::string>(module);
  return name == "torch" || name.starts_with("torch.");
}

const NativeOp* find_op(PyObject* function) {
  if (const NativeOp* const* op = by_identity.find(function)) return *op;
  PyObject* position = PyDict_GetItem(positions, function);
  return position == nullptr ? nullptr : &ops[PyLong_AsSize_t(position)];
}

std::span<const EntryPoint> entry_points() { return module_functions; }

void bind_ops(nb::module_& module) {
  load_conversions();
  positions = nb::dict().release().ptr();
  def_attributes();
  def_composites();
  def_elementwise();
  def_factories();
  def_indexing();
  def_linalg();
  def_nn();
  def_random();
  def_reductions();
  def_shapes();

  module.def("op_rows", [] { return listing; });
  module.def("simd_targets", kernels::simd_targets);
  module.def("use_simd_target", kernels::use_simd_target);
}

}  // namespace finegrad::python
