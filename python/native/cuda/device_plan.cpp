#include "native/cuda/device_plan.h"

#include <nanobind/stl/string.h>

#include "finegrad/cuda/estimates.h"
#include "native/call/device_settings.h"

namespace finegrad::python {
namespace {

// It tells a sweep that the hub which saves it ran on the device.
struct ArenaLoan final : Loan {
  using Loan::Loan;
  std::shared_ptr<DevicePlan> plan;
};

Ref<Storage> storage_for(nb::object tensor) {
  return borrow_remote(std::make_unique<Loan>(std::move(tensor)));
}

std::vector<bool> which_on_host(std::span<const Tensor> tensors) {
  std::vector<bool> on_host;
  for (const Tensor& tensor : tensors) on_host.push_back(is_on_host(tensor.storage()));
  return on_host;
}

// A device goes on after a failed check, and so may give one of PyTorch's ops the very indices that
// the check was to keep from it. CUDA answers those with an assertion, and serves the process no
// more.
bool guards_indices(const plan::Program& program) {
  const Trace& trace = program.source->trace;
  const auto is_index = [&](const Access& of) {
    return is_integer(trace.buffers[of.buffer].dtype);
  };
  const auto takes_indices = [&](const Instruction& of) {
    return of.kind == Kind::Call && trace.routines[of.detail]->needs_host() &&
           std::ranges::any_of(std::span(trace.accesses).subspan(of.first + of.outputs, of.inputs),
                               is_index);
  };
  const auto check = std::ranges::find(trace.instructions, Kind::Check, &Instruction::kind);
  return std::any_of(check, trace.instructions.end(), takes_indices);
}

// `assign`, for all of an input that is on the device.
void write_on_device(const Tensor& input, const Tensor& values) {
  const Quiet quiet;
  Storage& storage = input.storage();
  Loan& loan = *remote_loan(storage);
  if (storage.readers != nullptr) {
    const Ref<Storage> earlier =
        storage_for(call_method(devices("flat")(loan.alias), FINEGRAD_NAME("clone")));
    while (Saved* saved = storage.readers) {
      const Layout layout = saved->layout;
      saved->clear();
      saved->hold(earlier.get(), layout, saved->offset);
    }
  }
  devices("overwrite")(loan.alias, remote_loan(values.storage())->alias);
  if (values.requires_grad()) input.root().node = values.root().node;
  loan.after_write(input.root(), values.requires_grad());
  loan.is_newer = false;
}

// Null unless a replay made it.
Node* hub_of(const Tensor& output) {
  Node& node = *output.root().node;
  return as_folded(node) != nullptr ? node.edges()[0].node.get() : nullptr;
}

ArenaLoan* arena_of(Node* hub) {
  const bool saves = hub != nullptr && hub->saved_count > 0 && hub->saved()[0].storage;
  return saves ? dynamic_cast<ArenaLoan*>(hub->saved()[0].storage->lender.get()) : nullptr;
}

// The flat gradient of the output node at this position of a hub; null if no seed reaches it.
Ref<Storage> seed_at(size_t position, std::span<const Tensor> outputs,
                     std::span<const Tensor> seeds) {
  std::vector<size_t> found;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (as_folded(*outputs[i].root().node)->position == position) found.push_back(i);
  }
  if (found.empty()) return {};
  const Edge first = outputs[found[0]].edge();
  const Tensor& seed = seeds[found[0]];
  if (found.size() == 1 && first.layout->covers(first.node->size) && seed.layout() == first.layout)
    return Ref(&seed.storage());
  const Quiet quiet;
  nb::list places;
  for (const size_t i : found) {
    const Edge edge = outputs[i].edge();
    places.append(nb::make_tuple(export_result(seeds[i]), tuple_of(edge.layout->sizes),
                                 tuple_of(edge.layout->strides), edge.offset));
  }
  return storage_for(devices("flat_gradient")(first.node->size, places));
}

}  // namespace

bool DevicePlan::is_wanted() {
  return current_placement() != nullptr && wanted_place() != Place::Host;
}

DevicePlan::DevicePlan(std::shared_ptr<Replayer> replayer, std::span<const Tensor> inputs,
                       std::span<const Tensor> outputs)
    : plan_(std::static_pointer_cast<CallPlan>(std::move(replayer))),
      device_(nb::borrow(current_placement()->device())),
      is_default_(current_placement()->is_default()),
      inputs_on_host_(which_on_host(inputs)),
      outputs_on_host_(which_on_host(outputs)) {
  const Place place = wanted_place();
  if (wants_kernels()) {
    const Quiet quiet;
    as_kernels_ = has_kernels(device_);
  }
  host_reason_ = place == Place::Host ? "FINEGRAD_PLACE is host" : obstacle(inputs, outputs);
  if (host_reason_.empty() && place == Place::Faster) host_reason_ = estimate_against();
  if (host_reason_.empty()) forward_.emplace(plan_->program, as_kernels_);
}

std::string DevicePlan::obstacle(std::span<const Tensor> inputs,
                                 std::span<const Tensor> outputs) const {
  if (!plan_->program->source) return "its regions branch, or none of its inputs is on the device";
  if (plan_->program->has_effects) return "it draws random numbers, or has an op that may raise";
  if (guards_indices(*plan_->program))
    return "an op that finegrad lacks takes integers after a check";
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs_on_host_[i] && plan_->inputs[i].written != kNoId) return "it writes to a CPU tensor";
    if (mirror_of(inputs[i].storage()) != nullptr) return "an expanded input requires a gradient";
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (plan_->outputs[i].shift != kNoId) return "it returns a view at a tensor's index";
    if (outputs_on_host_[i] && !outputs[i].storage().lent) return "it returns a CPU tensor";
  }
  return {};
}

std::string DevicePlan::estimate_against() const {
  int64_t bytes = 0;
  for (const CallPlan::Input& input : plan_->inputs)
    bytes += input.layout->extent * size_of(input.dtype);
  for (const plan::Program::Output& output : plan_->program->outputs)
    bytes += output.size * size_of(output.dtype);
  const cuda::Estimates times = cuda::estimate(*plan_->program, bytes);
  const double on_device = as_kernels_ ? times.as_kernels : times.as_module;
  if (on_device <= times.on_host) return {};
  return "its steps are too small for the device: by an estimate, " +
         std::to_string(std::llround(times.on_host)) + " microseconds against " +
         std::to_string(std::llround(on_device));
}

bool DevicePlan::fits(std::span<const Tensor> inputs) const {
  const Quiet quiet;
  return which_on_host(inputs) == inputs_on_host_ && Placement::adopt(device_) &&
         current_placement()->is_default() == is_default_;
}

std::optional<Tensors> DevicePlan::run(std::span<const Tensor> inputs) {
  Placement& placement = *current_placement();
  std::optional<DeviceRun> run;
  if (forward_ && plan_->accepts(inputs)) {
    std::vector<Storage*> storages;
    for (const Tensor& input : inputs) storages.push_back(&input.storage());
    run = forward_->run(placement, storages);
  }
  if (!run) {
    placement.fetch(own_call()->imports);
    std::optional<Tensors> outputs = plan_->run(inputs);
    for (size_t i = 0; outputs && i < outputs->size(); ++i) {
      if (outputs_on_host_[i]) placement.mark_on_host((*outputs)[i].storage());
    }
    return outputs;
  }
  if (run->miss) {
    plan_->last_miss = *run->miss;
    return std::nullopt;
  }
  auto arena = std::make_unique<ArenaLoan>(std::move(run->arena));
  arena->plan = shared_from_this();
  std::vector<Ref<Storage>> outputs;
  for (nb::object& output : run->outputs) outputs.push_back(storage_for(std::move(output)));
  return plan_->dress(inputs, borrow_remote(std::move(arena)), outputs, write_on_device);
}

void DevicePlan::report(const nb::dict& fields) const {
  fields["executor"] = forward_ ? forward_->executor() : "host";
  const std::string& reason = forward_ ? forward_->reason() : host_reason_;
  if (!reason.empty()) fields["executor_reason"] = reason;
  if (backward_executor_ != nullptr) fields["backward_executor"] = backward_executor_;
}

std::optional<Tensors> DevicePlan::run_backward(Node& hub, const ReplayedBackward& backward,
                                                const std::vector<bool>& needs_grad,
                                                const std::vector<Ref<Storage>>& seeds) {
  std::vector<bool> choice = needs_grad;
  std::vector<Storage*> inputs;
  for (const Saved& saved : hub.saved()) inputs.push_back(saved.storage.get());
  for (const Ref<Storage>& seed : seeds) {
    choice.push_back(static_cast<bool>(seed));
    if (seed) inputs.push_back(seed.get());
  }
  const std::optional<ReplayedBackward::Planned> planned = backward.planned(choice);
  if (!planned || planned->program->has_effects) return std::nullopt;
  if (!backwards_.contains(planned->program.get()) && guards_indices(*planned->program))
    return std::nullopt;
  std::shared_ptr<DeviceProgram>& entry = backwards_[planned->program.get()];
  if (!entry) entry = std::make_shared<DeviceProgram>(planned->program, as_kernels_);
  const std::shared_ptr<DeviceProgram> program = entry;
  std::erase_if(backwards_, [](const auto& known) { return known.second->is_orphan(); });

  std::optional<DeviceRun> run = program->run(*current_placement(), inputs);
  if (!run || run->miss) return std::nullopt;
  backward_executor_ = program->executor();
  Tensors gradients(needs_grad.size());
  for (size_t i = 0, next = 0; i < gradients.size(); ++i) {
    if (planned->reached[i])
      gradients[i] = Tensor(Root::make(storage_for(run->outputs[next++])), hub.edges()[i].layout);
  }
  return gradients;
}

std::optional<Tensors> differentiate_on_device(std::span<const Tensor> outputs,
                                               std::span<const Ref<Node>> leaves,
                                               std::span<const Tensor> seeds) {
  Node* hub = hub_of(outputs[0]);
  const ArenaLoan* arena = arena_of(hub);
  std::optional<Tensors> found;
  std::unordered_map<const Node*, size_t> places;
  if (arena != nullptr && !modes.grad_enabled &&
      std::ranges::count(outputs, hub, hub_of) == std::ssize(outputs)) {
    for (size_t i = 0; i < leaves.size(); ++i) places[leaves[i].get()] = i;
    std::vector<bool> needs_grad;
    for (const Edge& edge : hub->edges()) needs_grad.push_back(places.contains(edge.node.get()));
    const auto& fold = static_cast<const FoldedReplay&>(*as_folded(*outputs[0].root().node));
    const auto part =
        std::ranges::find(arena->plan->plan_->parts, fold.backward, &CallPlan::Part::backward);
    std::vector<Ref<Storage>> flat_seeds;
    for (size_t i = 0; i < part->roots.size(); ++i)
      flat_seeds.push_back(seed_at(i, outputs, seeds));
    found = arena->plan->run_backward(*hub, *fold.backward, needs_grad, flat_seeds);
  }
  if (!found) {
    fetch_for_sweep(outputs, seeds);
    return std::nullopt;
  }
  Tensors gradients(leaves.size());
  for (size_t i = 0; i < found->size(); ++i) {
    if ((*found)[i].defined()) gradients[places.at(hub->edges()[i].node.get())] = (*found)[i];
  }
  return gradients;
}

void fetch_for_sweep(std::span<const Tensor> outputs, std::span<const Tensor> seeds) {
  std::vector<Storage*> storages;
  for (const Tensor& seed : seeds) storages.push_back(&seed.storage());
  std::vector<const Node*> hubs;
  for (const Tensor& output : outputs) {
    Node* hub = output.defined() ? hub_of(output) : nullptr;
    const ArenaLoan* arena = arena_of(hub);
    if (arena == nullptr || std::ranges::find(hubs, hub) != hubs.end()) continue;
    hubs.push_back(hub);
    arena->plan->backward_executor_ = "host";
    for (const Saved& saved : hub->saved()) storages.push_back(saved.storage.get());
  }
  fetch(storages);
}

}  // namespace finegrad::python
