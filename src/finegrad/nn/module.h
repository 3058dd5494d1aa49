// Modules: structs that name their tensors, so that those can be trained, saved and replayed.
#pragma once

#include "finegrad/io/named_tensors.h"
#include "finegrad/jit/jit.h"
#include "finegrad/ops/function.h"

namespace finegrad {
namespace nn {

class Module;

// What a module has besides its parameters that can change what it computes, such as a wiring.
class Structure {
 public:
  // Its entries of the module's `state_dict`.
  virtual NamedTensors describe() const = 0;
  // Becomes what those entries describe, and resizes the module's parameters to fit. Returns what
  // undoes that, or throws and changes nothing.
  virtual std::function<void()> restore(const NamedTensors& state) = 0;
  // Differs after each change, so that no earlier plan is replayed.
  virtual uint64_t revision() const = 0;

 protected:
  ~Structure() = default;
};

// Collects what a module names. An undefined tensor is left out.
class Members {
 public:
  void operator()(const std::string& name, Tensor& tensor);
  void operator()(const std::string& name, Module& child);
  void operator()(Structure& structure);

 private:
  friend class Module;
  friend class Substitution;
  explicit Members(const Module& module);

  struct Entry {
    std::string name;
    Tensor* member;
    size_t parameter;  // tied members have the same one
  };
  std::string prefix_;
  std::vector<Entry> entries_;
  Tensors parameters_;
  std::vector<std::pair<std::string, Structure*>> structures_;  // with their prefixes
};

// A copy of a module shares its tensors, which is how to tie weights.
class Module {
 public:
  virtual ~Module() = default;

  // Each tensor once, in the order named.
  Tensors parameters() const;
  // The first name of each.
  std::vector<std::string> parameter_names() const;
  // Under PyTorch's names, such as "encoder.0.weight". A tied tensor is there under each of its.
  NamedTensors state_dict() const;
  // Writes `state` into the parameters, converting between floating-point dtypes. If a name is
  // missing or unknown, or a value does not fit, it throws and changes nothing.
  void load_state_dict(const NamedTensors& state);
  // Differs after each change to a `Structure` within it.
  uint64_t revision() const;

 private:
  friend class Members;
  void load_parameters(const NamedTensors& state);
  // Calls `add(name, member)` for each tensor and each child module, and does nothing else.
  virtual void members(Members& add) = 0;
};

// A line for each parameter, and the total.
std::ostream& operator<<(std::ostream& out, const Module& module);

// For finegrad's own layers: a module uses other tensors as its parameters until a scope ends.
class Substitution {
 public:
  Substitution(Module& module, const Tensors& parameters);
  Substitution(const Substitution&) = delete;
  Substitution& operator=(const Substitution&) = delete;
  ~Substitution();

 private:
  Members own_;
};

// What `jit(module, f)` returns.
template <class F>
class JittedModule {
  struct Body {
    Module* module;
    F function;

    template <class... Arguments>
    auto operator()(const Tensors& parameters, uint64_t /*revision*/,
                    const Arguments&... arguments) const {
      const Substitution scope(*module, parameters);
      return function(arguments...);
    }
  };

 public:
  JittedModule(Module& module, F function)
      : module_(&module), jitted_(Body{&module, std::move(function)}) {}

  template <class... Arguments>
  auto operator()(const Arguments&... arguments) {
    return jitted_(module_->parameters(), module_->revision(), arguments...);
  }
  bool replayed() const { return jitted_.replayed(); }
  const std::string& reason() const { return jitted_.reason(); }

 private:
  Module* module_;
  Jitted<Body> jitted_;
};

}  // namespace nn

// `jit` for a function that refers to `module`, whose parameters then count as arguments. The
// module must outlive the result, and nothing in it may change but its parameters and structures.
template <class F>
nn::JittedModule<F> jit(nn::Module& module, F function) {
  return {module, std::move(function)};
}

}  // namespace finegrad
