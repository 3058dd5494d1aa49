// Records a function for `finegrad.export`, under all the conditions of a replay.
#include <nanobind/stl/string.h>

#include "finegrad/export/call.h"
#include "finegrad/trace/portable.h"
#include "native/call/custom_node.h"
#include "native/call/regions.h"
#include "native/call/state.h"
#include "native/call/write_observer.h"
#include "native/export/export.h"
#include "native/listing/listings.h"
#include "native/replay/guarded_plan.h"
#include "native/replay/lazy_recording.h"
#include "native/tensor/python_api.h"

namespace finegrad::python {
namespace {

// Lines that are new, and state that a first call sets up, each cost a recording.
constexpr int kAttempts = 5;

[[noreturn]] void refuse(const std::string& cause, const std::string& remedy = {}) {
  const nb::object refusal = nb::module_::import_("finegrad._export.listing").attr("Refusal");
  PyErr_SetString(refusal.ptr(), (remedy.empty() ? cause : cause + ". " + remedy).c_str());
  throw nb::python_error();
}

void refuse_if(const Reason& reason) {
  if (reason) refuse(reason->cause, reason->remedy);
}

// Keeps, until the end of a scope, the values of each tensor that calls are about to write to.
class Backups {
 public:
  explicit Backups(nb::list backups) : backups_(std::move(backups)) { write_observer = &keep_; }
  Backups(const Backups&) = delete;
  Backups& operator=(const Backups&) = delete;
  ~Backups() { write_observer = nullptr; }

 private:
  nb::list backups_;
  std::function<void(nb::handle)> keep_ = [this](nb::handle tensor) {
    const Quiet quiet;
    const nb::object values =
        call_method(call_method(tensor, FINEGRAD_NAME("detach")), FINEGRAD_NAME("clone"));
    backups_.append(nb::make_tuple(tensor, values, tensor.attr("requires_grad")));
  };
};

}  // namespace

class ExportedCall {
 public:
  // `make_arguments` gives a new tuple of them for each run. `backups` gets each tensor that a run
  // writes to, with its values and its `requires_grad` before that.
  ExportedCall(nb::object function, nb::object make_arguments, nb::list backups)
      : function_(std::move(function)), make_arguments_(std::move(make_arguments)) {
    if (Call::current() != nullptr) refuse("it is exported inside a decorated call", kMoveOut);
    if (!CensusTaker::is_possible()) refuse_if(watched_by_another());
    const Backups scope(std::move(backups));
    const Regions::Scope no_regions(nullptr);
    take_census();
    for (int left = kAttempts - 1; !record(left == 0) || !is_steady(left == 0);) --left;
  }

  // The arguments of the run that `inputs` are from.
  nb::object arguments() const { return arguments_; }
  bool gradients_follow_values() const { return gradients_follow_values_; }

  // The fields of `finegrad._export.record._Input` for each.
  nb::list inputs() const {
    nb::list all;
    for (size_t i = 0; i < plan_->inputs_.size(); ++i) {
      const int32_t binding = plan_->inputs_[i].binding;
      const CallPlan::Input& input = call_plan().inputs[i];
      all.append(nb::make_tuple(bindings_[binding], next_bindings_[binding],
                                plan_->guard_.describe(plan_->guard_.origin(binding)),
                                input.requires_grad, input.written != kNoId));
    }
    return all;
  }

  nb::list user_code() const {
    nb::list all;
    for (const auto& entry : census_->codes()) {
      if (entry.second.author == Author::User) all.append(entry.second.object);
    }
    return all;
  }

  nb::object listing() {
    try {
      if (gradients_follow_values_) return to_python(exporting::export_call(call_plan()));
      return to_python(listing_with_backward());
    } catch (const Error& error) {
      refuse(error.what());
    }
  }

  // An empty tensor of the dtype that the body saw for an output, if that is an encoding.
  nb::object model_of(size_t output) const { return plan_->template_.model_of(output); }
  nb::object result(const nb::tuple& outputs) const {
    return plan_->template_.build(bindings_, outputs)[plan_->result_part_];
  }

 private:
  const CallPlan& call_plan() const { return dynamic_cast<const CallPlan&>(plan_->replayer()); }

  Invocation next_invocation() {
    latest_ = make_arguments_();
    refuse_if(obstacle(latest_, keywords_));
    return {function_, latest_, keywords_};
  }

  void take_census() {
    const Invocation invocation = next_invocation();
    Call call;
    if (Call::current() == nullptr) refuse("the default dtype is one that finegrad lacks");
    const Portable portable(true);
    CensusTaker taker;
    nb::object result = invocation.run_in(call);
    census_ = taker.finish();
    call.finish(std::move(result));
    if (!census_) census_ = std::make_shared<Census>();
  }

  // What the guard binds now. If it fails, nothing, or a refusal if `insists`.
  std::optional<Bindings> match(const Invocation& invocation, bool insists) const {
    Bindings bindings = invocation.roots();
    const std::optional<Position> position = plan_->guard_.match(bindings);
    if (position && insists) {
      refuse("each call changes " + plan_->guard_.describe(*position),
             "Return the new value, and store it outside the function.");
    }
    return position ? std::nullopt : std::optional(std::move(bindings));
  }

  bool record(bool is_last) {
    const Invocation invocation = next_invocation();
    Call call;
    bindings_ = invocation.survey(*census_).bindings;
    const auto stops = [] { return Portable::stopped_gradients + custom_nodes_made(); };
    const int64_t earlier = stops();
    GuardedPlan::Recorded recorded = GuardedPlan::record(
        call, invocation, *census_, LazyRecording::could_help(*census_), {.portable = true});
    gradients_follow_values_ = stops() == earlier;
    plan_ = std::move(recorded.plan);
    call.finish(std::move(recorded.result));
    if (recorded.census) census_ = std::move(recorded.census);
    if (recorded.settled || is_last) refuse_if(recorded.refusal);
    arguments_ = latest_;
    return plan_ != nullptr;
  }

  // Whether the next call would find the state that the recorded one found.
  bool is_steady(bool insists) {
    const Invocation next = next_invocation();
    const Call call;
    const std::optional<Bindings> after = match(next, insists);
    if (!after) return false;
    for (const GuardedPlan::Store& store : plan_->stores_) {
      const Holder& holder = store.destination.holder;
      if (holder.pinned == nullptr && !(*after)[holder.binding].is(bindings_[holder.binding])) {
        refuse(
            "it stores a tensor in " + plan_->guard_.describe(plan_->guard_.origin(holder.binding)),
            "Return the tensor instead.");
      }
    }
    next_bindings_ = plan_->stores_.empty() ? bindings_ : *after;
    return true;
  }

  exporting::Listing listing_with_backward() {
    const Invocation invocation = next_invocation();
    Call call;
    const Bindings bindings = *match(invocation, true);
    std::vector<Tensor> examples;
    for (const GuardedPlan::Input& input : plan_->inputs_) {
      const NativeTensor* native = call.import(bindings[input.binding].ptr());
      if (native == nullptr || !input.describes(native->value)) {
        refuse("each call changes the shape or dtype of " +
               plan_->guard_.describe(plan_->guard_.origin(input.binding)));
      }
      examples.push_back(native->value);
    }
    std::optional<exporting::Listing> listing =
        exporting::export_call_with_backward(call_plan(), examples);
    if (listing) return std::move(*listing);
    refuse_if(plan_->backward_watch().refusal());
    refuse("its backward pass cannot be replayed",
           "Let `backward` depend only on its gradients, on `ctx` and on plain settings.");
  }

  nb::object function_, make_arguments_;
  nb::dict keywords_;
  nb::object latest_, arguments_;
  std::shared_ptr<Census> census_;
  std::shared_ptr<GuardedPlan> plan_;
  Bindings bindings_;       // before the recorded call
  Bindings next_bindings_;  // as the call's stores leave them
  bool gradients_follow_values_ = false;
};

void bind_export(nb::module_& module) {
  nb::class_<ExportedCall>(module, "ExportedCall")
      .def(nb::init<nb::object, nb::object, nb::list>())
      .def_prop_ro("arguments", &ExportedCall::arguments)
      .def_prop_ro("gradients_follow_values", &ExportedCall::gradients_follow_values)
      .def("inputs", &ExportedCall::inputs)
      .def("user_code", &ExportedCall::user_code)
      .def("listing", &ExportedCall::listing)
      .def("model_of", &ExportedCall::model_of)
      .def("result", &ExportedCall::result);
}

}  // namespace finegrad::python
