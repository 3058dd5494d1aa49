// The names on the lines of a census, read from their bytecode: all the state that those lines can
// reach lies behind these names.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "native/replay/census.h"
#include "native/replay/reason.h"

namespace finegrad::python {

struct Vocabulary {
  struct Attribute {
    nb::object name;
    bool by_user = false;
  };
  // What one code object that ran names outside itself.
  struct Scope {
    Author author = Author::User;
    std::vector<nb::object> globals;
    std::vector<nb::object> imports;
  };

  explicit Vocabulary(const Census& census);

  // Returns whether that changed anything.
  bool add_attribute(nb::handle name, Author author);
  // Whether any code names the attribute, and whether user code does.
  bool is_named(std::string_view name) const { return attributes.contains(name); }
  bool is_used(std::string_view name) const;
  // " at file:line" for a use of the name in the project's own code; empty if there is none.
  std::string where(std::string_view name) const;

  std::map<std::string, Attribute, std::less<>> attributes;
  std::set<std::string, std::less<>> variables;  // of closures
  std::unordered_map<PyObject*, Scope> scopes;
  std::vector<nb::object> literals;  // of user code: `getattr` may turn their strings into names
  bool dynamic = false;              // user code computes the names of attributes
  bool library_dynamic = false;      // library code does
  bool takes_gradients = false;      // it can reach `torch.autograd.grad`
  bool copies = false;               // and `copy.copy`
  Reason refusal;

 private:
  void read(const Census::Code& code);
  void refuse(std::string cause);

  std::map<std::string, std::string, std::less<>> places_;
};

}  // namespace finegrad::python
