#include "native/listing/listings.h"

#include <nanobind/stl/string.h>

#include "finegrad/export/program.h"
#include "finegrad/plan/compile.h"
#include "native/call/call.h"
#include "native/call/host_routine.h"
#include "native/tensor/python_api.h"

namespace finegrad::python {
namespace {

using exporting::Argument;
using exporting::Statement;

class Converter {
 public:
  nb::object operator()(const exporting::Listing& listing) const {
    nb::list statements;
    for (const Statement& statement : listing.statements) statements.append((*this)(statement));
    return types_.attr("Listing")(statements, (*this)(listing.results));
  }

  nb::object operator()(const Statement& statement) const {
    nb::dict keywords;
    for (const auto& [name, value] : statement.keywords) keywords[name.c_str()] = (*this)(value);
    constexpr const char* kKinds[] = {"input", "table", "call", "check", "routine", "attach"};
    return types_.attr("Statement")(kKinds[static_cast<int>(statement.kind)], statement.target,
                                    (*this)(statement.arguments), keywords, statement.number,
                                    describe_site(statement.place), detail_of(statement));
  }

  nb::object operator()(const Argument& argument) const {
    return std::visit(*this, argument.value);
  }
  nb::object operator()(std::monostate /*none*/) const { return nb::none(); }
  nb::object operator()(exporting::Name name) const { return name_type_(name.id); }
  nb::object operator()(const exporting::Global& global) const { return find_(global.path); }
  nb::object operator()(const std::string& text) const { return nb::cast(text); }

  nb::object operator()(const exporting::Slice& slice) const {
    const auto part = [](std::optional<int64_t> at) { return at ? nb::cast(*at) : nb::none(); };
    return nb::slice(part(slice.start), part(slice.stop), part(slice.step));
  }
  nb::object operator()(Scalar number) const {
    if (is_floating(number.dtype())) return nb::cast(number.as<double>());
    return number.dtype() == DType::Bool ? nb::cast(number.as<bool>())
                                         : nb::cast(number.as<int64_t>());
  }
  nb::object operator()(const Argument::Tuple& items) const {
    nb::list all;
    for (const Argument& item : items) all.append((*this)(item));
    return nb::tuple(all);
  }

 private:
  nb::object detail_of(const Statement& statement) const {
    if (statement.kind == Statement::Kind::Table) {
      return nb::make_tuple(nb::bytearray(statement.bytes.data(), statement.bytes.size()),
                            (*this)(Argument(statement.shape)), (*this)(Argument(statement.dtype)));
    }
    if (statement.kind == Statement::Kind::Routine) {
      const auto* routine = dynamic_cast<const HostRoutine*>(statement.routine.get());
      if (routine == nullptr)
        fail("it runs `", statement.routine->name(), "`, which has no form in PyTorch's ops");
      const auto count = [&](size_t i) {
        return std::get<Argument::Tuple>(statement.arguments[i].value).size();
      };
      return routine->operation(count(0), count(2));
    }
    if (statement.backwards.empty()) return nb::none();
    nb::dict backwards;
    for (const Statement::Backward& backward : statement.backwards) {
      nb::list seeded;
      for (const bool is_seeded : backward.seeded) seeded.append(is_seeded);
      backwards[nb::tuple(seeded)] = (*this)(*backward.listing);
    }
    return backwards;
  }

  nb::object types_ = nb::module_::import_("finegrad._export.listing");
  nb::object name_type_ = types_.attr("Name");
  nb::object find_ = types_.attr("find");
};

}  // namespace

nb::object to_python(const exporting::Listing& listing) { return Converter()(listing); }

nb::object exported_module(const plan::Program& program) {
  const nb::object listing = to_python(exporting::export_program(program));
  const nb::object graphs = nb::module_::import_("finegrad._export.graph");
  try {
    return graphs.attr("program_module")(listing,
                                         program.source->request.first_output - plan::kFirstInput);
  } catch (const nb::python_error& error) {
    if (!error.matches(graphs.attr("Refusal"))) throw;
    fail(nb::str(error.value()).c_str());
  }
}

}  // namespace finegrad::python
