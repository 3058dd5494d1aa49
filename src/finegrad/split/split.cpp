#include "finegrad/split/split.h"

#include <ostream>

#include "finegrad/autograd/grad.h"
#include "finegrad/autograd/history.h"
#include "finegrad/ops/views.h"
#include "finegrad/split/view_text.h"
#include "finegrad/tensor/error.h"
#include "finegrad/trace/recorder.h"

namespace finegrad {
namespace {

uint64_t stamp_of(const Tensor& weight) {
  return finegrad::stamp_of(weight.view().array(), weight.storage().version);
}

// Its gradient would be lost.
void refuse_captured(const History& history, const std::vector<Ref<Node>>& leaves,
                     uint64_t horizon) {
  const auto is_older = [&](const History::Entry& entry) { return entry.node->order < horizon; };
  const auto is_reached = [&](const Ref<Node>& leaf) { return history.find(leaf.get()) >= 0; };
  if (std::ranges::count_if(history.entries(), is_older) >
      std::ranges::count_if(leaves, is_reached)) {
    fail("split: the function uses a tensor that requires a gradient, and is neither an argument ",
         "nor a parameter of the module; pass it in, or detach it");
  }
}

}  // namespace

int64_t SavedTensors::nbytes() const {
  int64_t total = 0;
  for (const SavedTensor& tensor : tensors()) total += tensor.nbytes;
  return total;
}

SplitTape& SavedTensors::tape_for(std::string_view pass) {
  for (const Weight& weight : weights_) {
    if (tape_.is_spent() || !weight.tensor.requires_grad()) continue;
    if (stamp_of(weight.tensor) != weight.stamp) fail_for_changed_weight(pass, weight.name);
  }
  return tape_;
}

NamedTensors SavedTensors::take_weights(Tensors& gradients) const {
  NamedTensors named;
  const size_t first = gradients.size() - weights_.size();
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (gradients[first + i].defined()) named.emplace(weights_[i].name, gradients[first + i]);
  }
  gradients.resize(first);
  return named;
}

std::ostream& operator<<(std::ostream& out, const SavedTensors& saved) {
  for (const SavedTensor& tensor : saved.tensors()) {
    out << tensor.name << ": " << type_text(tensor.dtype, Layout::contiguous(tensor.shape)) << ", "
        << tensor.nbytes << " bytes\n";
  }
  return out << saved.nbytes() << " bytes in all\n";
}

Tensors BackwardPasses::backward_input(SavedTensors& saved, const Tensors& grad_out) {
  Tensors gradients = saved.tape_for("backward_input").backward_input(grad_out);
  saved.take_weights(gradients);
  return gradients;
}

NamedTensors BackwardPasses::backward_weight(SavedTensors& saved) {
  Tensors gradients = saved.tape_for("backward_weight").backward_weight();
  return saved.take_weights(gradients);
}

std::pair<Tensors, NamedTensors> BackwardPasses::backward(SavedTensors& saved,
                                                          const Tensors& grad_out) {
  Tensors gradients = saved.tape_for("backward").backward(grad_out);
  NamedTensors named = saved.take_weights(gradients);
  return {std::move(gradients), std::move(named)};
}

std::ostream& operator<<(std::ostream& out, const BackwardPasses& passes) {
  if (passes.programs_) return out << passes.programs_->text();
  return out << "forward, backward_input and backward_weight: forward has not run yet\n";
}

Tensor BackwardPasses::cut(const Tensor& argument, Tensors& inputs) {
  const bool is_cut = argument.defined() && argument.requires_grad();
  return inputs.emplace_back(is_cut ? make_leaf(detach(argument)) : argument);
}

Tensors BackwardPasses::cut(const Tensors& arguments, Tensors& inputs) {
  Tensors leaves;
  for (const Tensor& argument : arguments) leaves.push_back(cut(argument, inputs));
  return leaves;
}

SavedTensors BackwardPasses::record(nn::Module& module, const Tensors& inputs, Tensors& outputs,
                                    const std::function<Tensors(bool planned)>& body) {
  refuse_replay("it runs split passes");
  const Tensors parameters = module.parameters();
  Tensors sources = inputs;
  const Tensors weights = cut(parameters, sources);
  std::vector<Ref<Node>> leaves;
  for (const Tensor& source : sources)
    leaves.push_back(source.defined() ? source.root().node : Ref<Node>());

  const uint64_t horizon = Node::now();
  std::optional<Recorder> traced;
  {
    const GradMode with_history(true);
    const nn::Substitution scope(module, weights);
    if (!programs_ && !is_tracing()) traced.emplace(Recorder::Purpose::Listing);
    outputs = body(planned_);
    if (traced) traced->stop();
  }
  const History history(outputs, horizon);
  refuse_captured(history, leaves, horizon);
  planned_ = planned_ || is_fine_grained(history);

  const std::vector<std::string> names = module.parameter_names();
  if (traced) {
    std::vector<Programs::Source> named;
    for (const Tensor& input : inputs) {
      if (input.defined()) named.push_back({'x' + std::to_string(&input - inputs.data()), input});
    }
    const size_t input_count = named.size();
    for (size_t i = 0; i < weights.size(); ++i) named.push_back({names[i], weights[i]});
    programs_.emplace(*traced, named, input_count, outputs);
  }
  std::vector<SavedTensors::Weight> stamped;
  std::vector<Ref<Storage>> state;
  for (size_t i = 0; i < parameters.size(); ++i) {
    stamped.push_back({names[i], parameters[i], stamp_of(parameters[i])});
    state.emplace_back(&parameters[i].storage());
  }
  SplitTape tape(outputs, std::move(leaves), inputs.size(), std::move(state));
  for (Tensor& output : outputs) {
    if (output.defined()) output = detach(output);
  }
  return {std::move(tape), std::move(stamped)};
}

}  // namespace finegrad
