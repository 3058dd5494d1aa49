#include "native/track/frames.h"

#include "native/call/frames.h"
#include "native/call/module_calls.h"

namespace finegrad::python {
namespace {

using track::kNone;

nb::object local_of(PyFrameObject* frame, nb::handle name) {
  return nb::getattr(reinterpret_cast<PyObject*>(frame), FINEGRAD_NAME("f_locals"))[name];
}

}  // namespace

void ModulePaths::add(nb::handle module, track::Text path) {
  if (find(module) == kNone) entries_[attributes_of(module)] = {nb::weakref(module), path};
}

track::Text ModulePaths::find(nb::handle module) const {
  return find_by_attributes(attributes_of(module));
}

track::Text ModulePaths::find_by_attributes(const void* attributes) const {
  const auto known = entries_.find(attributes);
  return known == entries_.end() || known->second.module().is_none() ? kNone : known->second.path;
}

void Frames::start(nb::handle entry, nb::handle discover) {
  entry_ = nb::borrow(entry);
  discover_ = nb::borrow(discover);
  apply_door_.emplace();
}

void Frames::stop() {
  entry_ = discover_ = nb::none();
  apply_door_.reset();
}

Frames::Role Frames::role_of(PyObject* code) {
  if (const auto known = codes_.find(code); known != codes_.end()) return known->second.role;
  const auto role = static_cast<Role>(int_of(FINEGRAD_TRACK_HELPER("role_of")(nb::handle(code))));
  codes_[code] = {nb::borrow(code), role};
  return role;
}

Frames::Context Frames::look(std::span<PyObject* const> modules) {
  Context context;
  std::vector<Call> calls;
  std::vector<PyFrameObject*> module_calls;
  bool is_derivative = false;
  context.recomputes = !modules.empty();
  walk_frames([&](PyFrameObject* frame, PyCodeObject* running) {
    auto* code = reinterpret_cast<PyObject*>(running);
    const Role role = role_of(code);
    if (role == Role::User) calls.push_back({code, instruction_of(frame)});
    if (role == Role::ModuleCall) module_calls.push_back(frame);
    context.recomputes |= role == Role::ModuleCall || role == Role::Checkpoint;
    context.is_seed |= role == Role::Seed;
    context.in_optimizer |= role == Role::Optimizer;
    is_derivative = role == Role::Engine && !context.recomputes;
    return !is_derivative && !entry_.is(reinterpret_cast<PyObject*>(frame));
  });
  if (is_derivative) return context;
  context.line = line_of(calls);
  context.module = module_of(modules, module_calls);
  return context;
}

track::Id Frames::line_of(std::span<const Call> calls) {
  track::Id caller = kNone;
  for (size_t depth = calls.size(); depth-- > 0;) {
    const Call& call = calls[depth];
    const std::tuple key(caller, call.code, call.instruction);
    auto known = lines_.find(key);
    if (known == lines_.end()) {
      nb::list outer;
      for (const Call& other : calls.subspan(depth + 1)) outer.append(nb::handle(other.code));
      const nb::object line =
          FINEGRAD_TRACK_HELPER("describe_line")(nb::handle(call.code), call.instruction, outer);
      const track::Id id = log_.add_line({.file = intern(log_, line.attr("file")),
                                          .code = intern(log_, line.attr("code")),
                                          .function = intern(log_, line.attr("function")),
                                          .number = nb::cast<int32_t>(line.attr("number")),
                                          .function_line = nb::cast<int32_t>(line.attr("start")),
                                          .loop = nb::cast<int32_t>(line.attr("loop")),
                                          .caller = caller});
      known = lines_.emplace(key, id).first;
    }
    caller = known->second;
  }
  return caller;
}

track::Text Frames::module_of(std::span<PyObject* const> unframed,
                              std::span<PyFrameObject* const> frames) {
  const size_t count = unframed.size() + frames.size();
  const auto module = [&](size_t depth) {
    return depth < unframed.size()
               ? nb::borrow(unframed[depth])
               : local_of(frames[depth - unframed.size()], FINEGRAD_NAME("self"));
  };
  for (size_t depth = 0; depth < count; ++depth) {
    if (const track::Text path = paths.find(module(depth)); path != kNone) return path;
  }
  if (count == 0 || discover_.is_none()) return 0;
  discover_(module(count - 1));
  return paths.find(module(count - 1)) == kNone ? 0 : module_of(unframed, frames);
}

track::Text Frames::saver() {
  if (PyTypeObject* function = function_being_applied()) {
    const bool is_own =
        is_true(nb::getattr(function, "__module__").attr("startswith")("finegrad."));
    if (!is_own) return intern(log_, nb::getattr(function, "__name__"));
  }
  track::Text name = 0;
  walk_frames([&](PyFrameObject* /*frame*/, PyCodeObject* code) {
    if (role_of(reinterpret_cast<PyObject*>(code)) == Role::Checkpoint)
      name = log_.intern("checkpoint");
    return false;
  });
  return name;
}

}  // namespace finegrad::python
