// Reads the bytecode of CPython 3.10 to 3.14. Opcodes are found by name, as their numbers differ.
#include "native/replay/vocabulary.h"

#include <array>
#include <initializer_list>

namespace finegrad::python {
namespace {

enum class Use : uint8_t {
  Unknown,  // it prevents replay
  None,
  Extend,
  Constant,
  SmallInt,
  Global,
  Attribute,
  Variable,
  Import,
  Pattern,
  Class,
};

struct Opcode {
  Use use = Use::Unknown;
  int flag_bits = 0;  // the low bits of its argument that are not part of the index
};

std::array<Opcode, 256> read_opcodes() {
  std::array<Opcode, 256> table;
  const nb::module_ opcodes = nb::module_::import_("opcode");
  const nb::object numbers = opcodes.attr("opmap");
  // An instruction that takes a name, a cell or a constant must have a row below.
  const nb::object reaching =
      opcodes.attr("hasname") + opcodes.attr("hasfree") + opcodes.attr("hasconst");
  for (size_t number = 0; number < table.size(); ++number) {
    const bool exists = numbers.attr("__contains__")(opcodes.attr("opname")[number]).is(Py_True);
    if (exists && !is_true(reaching.attr("count")(number))) table[number].use = Use::None;
  }
  const auto set = [&](Use use, std::initializer_list<const char*> names, int flag_bits = 0) {
    for (const char* name : names) {
      const auto number = nb::cast<size_t>(numbers.attr("get")(name, table.size()));
      if (number < table.size()) table[number] = {use, flag_bits};
    }
  };
  set(Use::Extend, {"EXTENDED_ARG"});
  set(Use::Constant, {"LOAD_CONST", "RETURN_CONST", "KW_NAMES"});
  set(Use::SmallInt, {"LOAD_SMALL_INT"});
  set(Use::None, {"MAKE_CELL", "LOAD_CLOSURE", "STORE_NAME", "DELETE_NAME"});
  set(Use::Global, {"LOAD_GLOBAL"}, PY_VERSION_HEX >= 0x030B0000 ? 1 : 0);
  set(Use::Global, {"STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"});
  set(Use::Attribute, {"LOAD_ATTR"}, PY_VERSION_HEX >= 0x030C0000 ? 1 : 0);
  set(Use::Attribute, {"LOAD_SUPER_ATTR"}, 2);
  set(Use::Attribute, {"LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM"});
  set(Use::Variable,
      {"LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"});
  set(Use::Import, {"IMPORT_NAME"});
  set(Use::Pattern, {"MATCH_CLASS"});
  set(Use::Class, {"LOAD_BUILD_CLASS"});
  return table;
}

const Opcode& opcode(uint8_t number) {
  static const std::array<Opcode, 256> table = read_opcodes();
  return table[number];
}

nb::object variable_name(nb::handle code, size_t index) {
#if PY_VERSION_HEX >= 0x030B0000
  return code.attr("_varname_from_oparg")(index);
#else
  return (code.attr("co_cellvars") + code.attr("co_freevars"))[index];
#endif
}

bool is_attribute_builtin(std::string_view name) {
  return name == "getattr" || name == "hasattr" || name == "setattr" || name == "delattr";
}

}  // namespace

Vocabulary::Vocabulary(const Census& census) {
  for (const char* name : implicit_attributes()) {
    add_attribute(nb::steal(PyUnicode_InternFromString(name)), Author::Library);
  }
  for (const auto& [key, code] : census.codes()) {
    if (code.author != Author::Finegrad) read(code);
  }
  // From Python 3.14, a class keeps its annotations under another name.
  if (is_used("__annotations__"))
    add_attribute(FINEGRAD_NAME("__annotations_cache__"), Author::User);
  for (const auto& [name, attribute] : attributes) {
    const Verdict verdict =
        judge_attribute(name, attribute.by_user ? Author::User : Author::Library);
    dynamic = dynamic || verdict == Verdict::Dynamic;
  }
}

void Vocabulary::read(const Census::Code& code) {
  Scope& scope = scopes[code.object.ptr()];
  scope.author = code.author;
  const bool by_user = code.author == Author::User;
  const bool in_project = by_user && is_project_file(text_of(code.get()->co_filename));
  const nb::bytes bytecode(code.object.attr("co_code"));
  const auto* bytes = static_cast<const uint8_t*>(bytecode.data());
  std::array<nb::object, 2> constants;  // the last two, of which an import's level is the first
  size_t argument = 0;
  for (size_t at = 0; at < bytecode.size(); at += 2) {
    const Opcode& op = opcode(bytes[at]);
    argument = argument << 8 | bytes[at + 1];
    if (op.use == Use::Extend) continue;
    const size_t index = std::exchange(argument, 0) >> op.flag_bits;
    if (op.use == Use::None) continue;
    const int line = PyCode_Addr2Line(code.get(), static_cast<int>(at));
    if (!code.ran(line)) continue;

    nb::object name;
    if (op.use == Use::Constant) {
      constants = {constants[1], nb::borrow(PyTuple_GET_ITEM(code.get()->co_consts, index))};
      if (by_user) literals.push_back(constants[1]);
    } else if (op.use == Use::SmallInt) {
      constants = {constants[1], nb::int_(index)};
    } else if (op.use == Use::Unknown) {
      refuse("the body has an instruction that finegrad does not know at " +
             place_of(code.get(), line));
    } else if (op.use == Use::Pattern) {
      dynamic = true;
    } else if (op.use == Use::Class) {
      refuse("the body defines a class at " + place_of(code.get(), line));
    } else if (op.use == Use::Variable) {
      name = variable_name(code.object, index);
      variables.emplace(text_of(name.ptr()));
    } else {
      name = nb::borrow(PyTuple_GET_ITEM(code.get()->co_names, index));
    }
    if (!name.is_valid()) continue;

    const std::string text(text_of(name.ptr()));
    if (in_project && !places_.contains(text)) places_[text] = place_of(code.get(), line);
    if (op.use == Use::Global) {
      scope.globals.push_back(name);
      library_dynamic = library_dynamic || (!by_user && is_attribute_builtin(text));
    } else if (op.use == Use::Attribute) {
      if (judge_attribute(text, code.author) == Verdict::Unlisted) {
        refuse("the body uses `." + text + "` at " + place_of(code.get(), line) +
               ", which a plan cannot repeat");
      }
      add_attribute(name, code.author);
    } else if (op.use == Use::Import && by_user) {
      if (!constants[0].is_valid() || !constants[0].equal(nb::int_(0))) {
        refuse("the body makes a relative import at " + place_of(code.get(), line));
      }
      scope.imports.push_back(name);
    }
  }
}

void Vocabulary::refuse(std::string cause) {
  if (!refusal) refusal = because(std::move(cause), kMoveOut);
}

bool Vocabulary::add_attribute(nb::handle name, Author author) {
  const std::string_view text = text_of(name.ptr());
  const auto [entry, is_new] = attributes.try_emplace(std::string(text));
  if (is_new) entry->second.name = nb::borrow(name);
  return (author == Author::User && !std::exchange(entry->second.by_user, true)) || is_new;
}

bool Vocabulary::is_used(std::string_view name) const {
  const auto entry = attributes.find(name);
  return entry != attributes.end() && entry->second.by_user;
}

std::string Vocabulary::where(std::string_view name) const {
  const auto entry = places_.find(name);
  return entry == places_.end() ? std::string() : " at " + entry->second;
}

}  // namespace finegrad::python
