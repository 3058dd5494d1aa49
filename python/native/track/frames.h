// Reads from Python's stack where an op comes from. Hooks on modules would tell less, and would
// change which path some of them take.
#pragma once

#include <map>
#include <optional>

#include "native/call/apply_door.h"
#include "native/track/support.h"

namespace finegrad::python {

// The paths of modules. It keeps none of them alive.
class ModulePaths {
 public:
  void add(nb::handle module, track::Text path);
  // kNone if it is not known.
  track::Text find(nb::handle module) const;
  track::Text find_by_attributes(const void* attributes) const;

 private:
  struct Entry {
    nb::object module;  // a weak reference
    track::Text path;
  };
  // By the module's `__dict__`, which `jit(module)` shares with it.
  std::unordered_map<const void*, Entry> entries_;
};

class Frames {
 public:
  // What a piece of code means to an op that runs below it. As `Role` in `finegrad._track.lines`.
  enum class Role { User, Library, ModuleCall, Engine, Seed, Checkpoint, Optimizer };

  struct Context {
    track::Id line = track::kNone;
    track::Text module = 0;
    bool recomputes = false;  // in backward: a module or a checkpoint is running forward code
    bool is_seed = false;     // it makes the first gradient of a backward
    bool in_optimizer = false;
  };

  explicit Frames(track::Log& log) : log_(log) {}
  // Frames outside `entry` are ignored, unless it is None. `discover` is None, or is called with an
  // outermost module that has no path yet.
  void start(nb::handle entry, nb::handle discover);
  void stop();

  // `modules` are those, innermost first, that were called without a frame of their own.
  Context look(std::span<PyObject* const> modules = {});
  // The name of the custom function or checkpoint whose own code is running, or 0.
  track::Text saver();

  ModulePaths paths;

 private:
  struct Code {
    nb::object code;
    Role role;
  };
  struct Call {
    PyObject* code;
    int instruction;
  };

  Role role_of(PyObject* code);
  track::Id line_of(std::span<const Call> calls);
  track::Text module_of(std::span<PyObject* const> unframed,
                        std::span<PyFrameObject* const> frames);

  track::Log& log_;
  nb::object entry_ = nb::none(), discover_ = nb::none();
  std::optional<ApplyDoor> apply_door_;  // a custom function's `apply` may have no frame
  std::unordered_map<const PyObject*, Code> codes_;
  std::map<std::tuple<track::Id, PyObject*, int>, track::Id> lines_;  // by caller and call
};

}  // namespace finegrad::python
