#include "finegrad/nn/module.h"

#include <ostream>

#include "finegrad/ops/compose.h"

namespace finegrad::nn {
namespace {

constexpr std::string_view kLoad = "load_state_dict";

bool is_same_handle(const Tensor& a, const Tensor& b) {
  return &a.root() == &b.root() && a.offset() == b.offset() && a.layout() == b.layout();
}

// A copy, since `value` may be another parameter that is about to be overwritten.
Tensor fitted(const std::string& name, const Tensor& value, const Tensor& parameter) {
  if (!value.defined()) fail(kLoad, ": the value for \"", name, "\" is undefined");
  if (!(value.shape() == parameter.shape()) ||
      category(value.dtype()) != category(parameter.dtype())) {
    fail(kLoad, ": expected ", name_of(parameter.dtype()), " ", parameter.shape(), " for \"", name,
         "\", got ", name_of(value.dtype()), " ", value.shape());
  }
  if (parameter.layout()->may_overlap()) {
    fail(kLoad, ": the elements of \"", name, "\" overlap; give the module a clone of it");
  }
  return clone(to(value, parameter.dtype()));
}

bool differ(const Tensor& a, const Tensor& b) {
  return static_cast<bool>(any((a != b) & ((a == a) | (b == b))));  // NOLINT: NaN equals NaN here
}

}  // namespace

// One virtual function serves both reading and substitution, so it cannot be const.
Members::Members(const Module& module) { const_cast<Module&>(module).members(*this); }

void Members::operator()(const std::string& name, Tensor& tensor) {
  if (!tensor.defined()) return;
  const auto is_tied = [&](const Tensor& other) { return is_same_handle(tensor, other); };
  const size_t parameter = std::ranges::find_if(parameters_, is_tied) - parameters_.begin();
  if (parameter == parameters_.size()) parameters_.push_back(tensor);
  entries_.push_back({prefix_ + name, &tensor, parameter});
}

void Members::operator()(const std::string& name, Module& child) {
  const size_t length = prefix_.size();
  prefix_ += name + '.';
  child.members(*this);
  prefix_.resize(length);
}

void Members::operator()(Structure& structure) { structures_.emplace_back(prefix_, &structure); }

uint64_t Module::revision() const {
  constexpr uint64_t kMixer = 0x9e3779b97f4a7c15;
  uint64_t all = 0;
  const Members own(*this);
  for (const auto& [prefix, structure] : own.structures_)
    all = all * kMixer + structure->revision();
  return all;
}

Tensors Module::parameters() const { return Members(*this).parameters_; }

std::vector<std::string> Module::parameter_names() const {
  std::vector<std::string> names;
  for (const Members own(*this); const Members::Entry& entry : own.entries_) {
    if (entry.parameter == names.size()) names.push_back(entry.name);
  }
  return names;
}

NamedTensors Module::state_dict() const {
  NamedTensors state;
  const Members own(*this);
  const auto add = [&](const std::string& name, const Tensor& value) {
    if (!state.emplace(name, value).second) {
      fail("state_dict: two members are named \"", name, "\"; rename one");
    }
  };
  for (const Members::Entry& entry : own.entries_) add(entry.name, *entry.member);
  for (const auto& [prefix, structure] : own.structures_) {
    for (const auto& [name, value] : structure->describe()) add(prefix + name, value);
  }
  return state;
}

void Module::load_state_dict(const NamedTensors& state) {
  std::vector<std::function<void()>> undoings;
  try {
    const Members own(*this);
    for (const auto& [prefix, structure] : own.structures_) {
      NamedTensors part;
      for (auto at = state.lower_bound(prefix); at != state.end() && at->first.starts_with(prefix);
           ++at) {
        part.emplace(at->first.substr(prefix.size()), at->second);
      }
      undoings.push_back(structure->restore(part));
    }
    load_parameters(state);
  } catch (...) {
    for (; !undoings.empty(); undoings.pop_back()) undoings.back()();
    throw;
  }
}

void Module::load_parameters(const NamedTensors& state) {
  const NoGrad no_grad;
  const NamedTensors known = state_dict();
  for (const auto& [name, value] : state) {
    if (!known.contains(name)) fail(kLoad, ": the module has no parameter \"", name, '"');
  }
  const Members own(*this);
  Tensors values(own.parameters_.size());
  for (const Members::Entry& entry : own.entries_) {
    const auto given = state.find(entry.name);
    if (given == state.end()) continue;
    const Tensor value = fitted(entry.name, given->second, *entry.member);
    if (values[entry.parameter].defined() && differ(values[entry.parameter], value)) {
      fail(kLoad, ": \"", entry.name, "\" is tied to a parameter that is given other values");
    }
    values[entry.parameter] = value;
  }
  for (const Members::Entry& entry : own.entries_) {
    if (!values[entry.parameter].defined()) fail(kLoad, ": \"", entry.name, "\" is missing");
  }
  for (size_t i = 0; i < values.size(); ++i) assign(own.parameters_[i], values[i]);
}

std::ostream& operator<<(std::ostream& out, const Module& module) {
  for (const auto& [name, x] : module.state_dict()) {
    out << name << ": " << name_of(x.dtype()) << ' ' << x.shape()
        << (x.requires_grad() ? "\n" : ", not trained\n");
  }
  int64_t total = 0;
  for (const Tensor& x : module.parameters()) total += x.numel();
  return out << total << " values\n";
}

Substitution::Substitution(Module& module, const Tensors& parameters) : own_(module) {
  expect(parameters.size() == own_.parameters_.size(), "jit", "a tensor for each parameter",
         parameters.size(), " for ", own_.parameters_.size());
  for (const Members::Entry& entry : own_.entries_) *entry.member = parameters[entry.parameter];
}

Substitution::~Substitution() {
  for (const Members::Entry& entry : own_.entries_) {
    *entry.member = own_.parameters_[entry.parameter];
  }
}

}  // namespace finegrad::nn
