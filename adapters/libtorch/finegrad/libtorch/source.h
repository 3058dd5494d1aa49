// Turns libtorch's ops and saves into a log's events.
#pragma once

#include <ATen/record_function.h>
#include <torch/csrc/autograd/node.h>

#include <map>
#include <set>

#include "finegrad/libtorch/device_times.h"
#include "finegrad/libtorch/frees.h"
#include "finegrad/libtorch/track.h"
#include "finegrad/tensor/error.h"

namespace finegrad::libtorch {

using Values = at::ArrayRef<const c10::IValue>;

// An op that has started.
struct Frame {
  struct Operand {
    track::Id id;
    c10::VariableVersion counter;  // shows whether the op wrote to it
    uint32_t version;
  };

  std::string_view name;
  track::OpEvent event;
  uint64_t first_node = 0;  // the sequence number of any node that it makes
  std::vector<Operand> operands;
  std::vector<track::Id> writes;
  c10::Device device = c10::kCPU;
  std::optional<c10::Event> device_start;
};

// Any thread may call anything.
class Source {
 public:
  Source(Track::Named parameters, int64_t max_events)
      : log(max_events), parameters_(std::move(parameters)) {
    for (const auto& [path, x] : parameters_) {
      log.set_parameter(id_of(x, track::Kind::Parameter), path);
      if (x.defined() && x.requires_grad()) trained_shapes_.insert(x.sizes().vec());
    }
    name_gradients();
  }

  void begin(Frame& op, Values arguments) {
    const std::lock_guard lock(mutex_);
    if (!frees_) return;
    frees_->poll();
    const std::vector<const at::Tensor*> inputs = tensors_in(arguments);
    describe(op, inputs);
    for (const at::Tensor* x : inputs) add_operand(op, *x, id_of(*x, kind_of_old(op.event.phase)));
    // A factory, or a copy to a device, names it.
    for (const c10::IValue& argument : arguments) {
      if (op.device.is_cpu() && argument.isDevice()) op.device = argument.toDevice();
    }
    op.device_start = device_times_.start(op.device);
    op.event.start = log.now();
  }

  void end(Frame& op, Values results) {
    op.event.end = log.now();
    const std::lock_guard lock(mutex_);
    if (!frees_) return;
    const std::vector<const at::Tensor*> outputs = tensors_in(results);
    for (const at::Tensor* x : outputs) meet(op, *x);
    std::vector<track::Id> reads;
    for (const Frame::Operand& x : op.operands) {
      const bool is_written = x.counter.enabled()
                                  ? x.counter.current_version() != x.version
                                  : op.name.ends_with('_') && &x == op.operands.data();
      if (is_written) op.writes.push_back(x.id);
      if (reads_values(op.name, &x == op.operands.data())) reads.push_back(x.id);
    }
    if (op.writes.empty() && !outputs.empty()) {
      op.event.trait = track::Trait::View;
      reads.clear();
    }
    const track::Id id = log.add_op(op.event, reads, op.writes);
    if (op.device_start) device_times_.end(id, op.device, std::move(*op.device_start));
    // A write to a view makes several nodes, which all stand for this op.
    for (uint64_t number = op.first_node; number < at::sequence_number::peek(); ++number) {
      nodes_[{at::RecordFunction::currentThreadId(), number}] = op.event.node;
    }
  }

  // Outside an op, it is a custom function that saves.
  track::Id save(Frame* op, const at::Tensor& x, bool is_hooked) {
    const std::lock_guard lock(mutex_);
    if (!frees_) return track::kNone;
    if (op != nullptr) return log.save(meet(*op, x), op->event.node, is_hooked);
    const NodeKey key(at::RecordFunction::currentThreadId(), at::sequence_number::peek() - 1);
    const auto [entry, is_new] = nodes_.try_emplace(key, ++last_node_);
    if (is_new) {
      const int64_t now = log.now();
      const track::Text name = log.intern("custom function");
      log.add_op({now, now, 0, entry->second, 0, name, track::kInferred}, {}, {});
    }
    return log.save(id_of(x, track::Kind::Input), entry->second, is_hooked);
  }

  void name(const at::Tensor& x, std::string_view name) {
    const std::lock_guard lock(mutex_);
    if (!frees_ || !x.defined()) {
      fail<ValueError>("libtorch::Track: expected a tensor to name '", name, "' before the scope ",
                       "stops, got ", frees_ ? "none" : "one after it");
    }
    log.set_name(id_of(x, track::Kind::Input), name);
  }

  // Brings the log up to date.
  void settle() {
    const std::lock_guard lock(mutex_);
    if (frees_) {
      frees_->poll();
      end_any_step();
    }
    device_times_.settle();
  }

  void stop() {
    const std::lock_guard lock(mutex_);
    end_any_step();
    parameters_.clear();
    frees_.reset();
    log.stop();
  }

  track::Log log;

 private:
  // libtorch numbers the nodes of each thread apart.
  using NodeKey = std::pair<uint64_t, uint64_t>;

  static std::vector<const at::Tensor*> tensors_in(Values values) {
    std::vector<const at::Tensor*> tensors;
    for (const c10::IValue& value : values) {
      for (const c10::IValue& item :
           value.isList() ? value.toListRef() : at::ArrayRef<c10::IValue>(value)) {
        if (item.isTensor() && item.toTensor().defined()) tensors.push_back(&item.toTensor());
      }
    }
    return tensors;
  }

  static bool reads_values(std::string_view op, bool is_first) {
    const bool ignores_first = op.ends_with("_like") || op.starts_with("new_") || op == "copy_" ||
                               op == "fill_" || op == "zero_";
    return !(is_first && ignores_first);
  }

  static track::Kind kind_of_new(track::Phase phase) {
    return phase == track::Phase::Forward ? track::Kind::Activation : kind_of_old(phase);
  }
  static track::Kind kind_of_old(track::Phase phase) {
    if (phase == track::Phase::Forward) return track::Kind::Input;
    return phase == track::Phase::Backward ? track::Kind::Gradient : track::Kind::Parameter;
  }

  static bool has_memory(const at::Tensor& x) {
    return x.defined() && x.layout() == at::kStrided && x.has_storage() &&
           !x.unsafeGetTensorImpl()->is_wrapped_number() && x.storage().sym_nbytes() != 0;
  }

  track::Id find(const at::Tensor& x) const {
    return has_memory(x) ? log.find(Frees::key_of(x.storage())) : track::kNone;
  }

  track::Id id_of(const at::Tensor& x, track::Kind kind, bool is_result = false) {
    if (const track::Id known = find(x); known != track::kNone || !has_memory(x)) return known;
    const track::Id id = log.add_tensor(Frees::key_of(x.storage()),
                                        {x.is_nested() ? std::vector{x.numel()} : x.sizes().vec(),
                                         static_cast<int64_t>(x.storage().nbytes()),
                                         log.intern(c10::getDtypeNames(x.scalar_type()).first),
                                         log.intern(x.device().str()), kind, is_result});
    if (id != track::kNone) frees_->await(x.storage());
    return id;
  }

  // A tensor that turns up during an op, and was not among its operands, is of its making.
  track::Id meet(Frame& op, const at::Tensor& x) {
    if (const track::Id known = find(x); known != track::kNone) return known;
    return op.writes.emplace_back(id_of(x, kind_of_new(op.event.phase), true));
  }

  static void add_operand(Frame& op, const at::Tensor& x, track::Id id) {
    const c10::VariableVersion& counter = x.unsafeGetTensorImpl()->version_counter();
    op.operands.push_back({id, counter, counter.enabled() ? counter.current_version() : 0});
    if (!x.is_cpu()) op.device = x.device();
  }

  void describe(Frame& op, const std::vector<const at::Tensor*>& inputs) {
    op.first_node = at::sequence_number::peek();
    if (const auto node = torch::autograd::get_current_node()) {
      has_run_backward_ = true;
      op.event.phase = track::Phase::Backward;
      const std::string name = node->name();
      has_accumulated_ = has_accumulated_ || name.ends_with("AccumulateGrad");
      op.event.name = log.intern(without_namespace(name));
      const auto maker = nodes_.find({node->thread_id(), node->sequence_nr()});
      op.event.node = maker == nodes_.end() ? 0 : maker->second;
      return;
    }
    end_any_step();
    op.event.phase = is_update(inputs) ? track::Phase::Optimizer : track::Phase::Forward;
    op.event.name = log.intern(op.name);
    op.event.node = ++last_node_;
    op.event.module = track::kInferred;
  }

  void end_any_step() {
    if (!std::exchange(has_accumulated_, false)) return;
    name_gradients();
    log.end_step();
  }

  void name_gradients() {
    for (const auto& [path, x] : parameters_) {
      if (!x.defined() || !x.is_leaf()) continue;
      log.set_parameter(id_of(x.grad(), track::Kind::Gradient), path, "grad");
    }
  }

  static std::string_view without_namespace(std::string_view name) {
    constexpr std::string_view kPrefix = "torch::autograd::";
    return name.starts_with(kPrefix) ? name.substr(kPrefix.size()) : name;
  }

  // An optimizer's step has no hook either. It works, without gradients, on a parameter's shape.
  bool is_update(const std::vector<const at::Tensor*>& inputs) const {
    if (!has_run_backward_ || c10::GradMode::is_enabled() || inputs.empty()) return false;
    const at::Tensor& first = *inputs[0];
    const auto is_alike = [&](const at::Tensor* x) {
      return !x->is_nested() && (x->dim() == 0 || x->sizes() == first.sizes());
    };
    return std::ranges::all_of(inputs, is_alike) && trained_shapes_.contains(first.sizes().vec());
  }

  std::mutex mutex_;
  std::optional<Frees> frees_{std::in_place, log};  // empty once it has stopped
  Track::Named parameters_;
  DeviceTimes device_times_{log};
  std::set<std::vector<int64_t>> trained_shapes_;
  std::map<NodeKey, uint64_t> nodes_;  // to the log's numbers
  uint64_t last_node_ = 0;
  bool has_run_backward_ = false;
  bool has_accumulated_ = false;  // a gradient, since the last step ended
};

}  // namespace finegrad::libtorch
