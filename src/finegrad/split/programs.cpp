#include "finegrad/split/programs.h"

#include "finegrad/autograd/sweep.h"
#include "finegrad/jit/tape_image.h"
#include "finegrad/ops/create.h"
#include "finegrad/ops/postponing.h"
#include "finegrad/split/split_tape.h"
#include "finegrad/split/trace_text.h"
#include "finegrad/split/view_text.h"

namespace finegrad {
namespace {

using Variable = TraceText::Variable;

// In the place of a custom function: its backward is one line, and computes nothing.
class StandIn final : public Function, public Routine {
 public:
  explicit StandIn(const Function& function)
      : name_(std::string(function.name()) + "_backward"), separable_(function.is_separable()) {}

  std::string_view name() const override { return name_; }
  bool is_separable() const override { return separable_; }
  void run(std::span<const Array> /*outputs*/, std::span<const Array> /*inputs*/) const override {}

  Tensors backward(const FunctionContext& context) override {
    Tensors gradients(context.edges.size());
    std::vector<View> outputs;
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!context.needs_grad[i]) continue;
      const Edge& edge = context.edges[i];
      gradients[i] = zeros(edge.layout->sizes, edge.node->dtype);
      outputs.push_back(gradients[i].view());
    }
    std::vector<View> inputs;
    for (const std::span<const Tensor> tensors : {context.grads, context.saved}) {
      for (const Tensor& tensor : tensors) {
        if (tensor.defined()) inputs.push_back(tensor.view());
      }
    }
    trace_call(std::make_shared<StandIn>(*this), outputs, inputs);
    return gradients;
  }

 private:
  std::string name_;
  bool separable_;
};

std::string joined(const std::vector<std::string>& parts) {
  std::string text;
  for (const std::string& part : parts) text += (text.empty() ? "" : ", ") + part;
  return text;
}

std::string program_text(std::string_view name, const std::vector<std::string>& parameters,
                         const std::string& lines, const std::vector<std::string>& results) {
  return std::string(name) + '(' + joined(parameters) + "):\n" + lines + "    return" +
         (results.empty() ? "" : " ") + joined(results) + '\n';
}

}  // namespace

class Programs::Backward {
 public:
  // Before the trace is taken from `traced`.
  Backward(Recorder& traced, std::span<const Source> sources, size_t input_count,
           std::span<const Tensor> outputs) {
    Tensors histories;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!outputs[i].defined() || !outputs[i].requires_grad()) continue;
      histories.push_back(outputs[i]);
      const Edge edge = outputs[i].edge();
      seeds_.push_back({outputs.size() == 1 ? "grad_out" : "grad_out" + std::to_string(i),
                        Layout(edge.layout->sizes, edge.layout->strides), edge.offset});
    }
    const History history(histories);
    std::vector<Ref<Node>> nodes;
    for (size_t i = 0; i < sources.size(); ++i) {
      const Ref<Node>& node = sources[i].tensor.root().node;
      if (history.find(node.get()) < 0) continue;
      nodes.push_back(node);
      leaves_.push_back({{"grad(" + sources[i].name + ')', node->layout}, node->dtype});
      if (i < input_count) first_weight_ = leaves_.size();
    }
    image_.emplace(histories, nodes, 0, traced);
    image_->replace_payloads([](const Payload& call) {
      return with_function(call, std::make_shared<StandIn>(function_of(call)));
    });
  }

  // Notes what the forward program calls the values that the tape saved.
  void take_names(TraceText& forward) {
    for (const Id id : image_->buffers()) {
      const TraceBuffer& buffer = forward.trace().buffers[id];
      const std::span<const std::byte> constant = forward.constant(id);
      const bool is_number = buffer.size == 1 && !constant.empty();
      values_.push_back({is_number ? Variable() : forward.variable(id), buffer.dtype, buffer.size});
      if (is_number) values_.back().number = {constant.begin(), constant.end()};
    }
  }

  std::string text() const;

 private:
  struct Leaf {
    Variable gradient;
    DType dtype;
  };
  struct Value {
    Variable variable;
    DType dtype;
    int64_t size;
    std::vector<std::byte> number = {};
  };

  std::optional<TapeImage> image_;
  std::vector<Variable> seeds_;  // each is laid out as its output is in its node
  std::vector<Leaf> leaves_;
  size_t first_weight_ = 0;
  std::vector<Value> values_;
};

std::string Programs::Backward::text() const {
  const NoGrad no_grad;
  std::vector<std::pair<Id, Variable>> names;
  std::vector<Ref<Storage>> values;
  std::vector<Ref<Node>> leaves;
  Tensors outputs;
  Tensors seeds;
  {
    const Untraced untraced;
    for (const Value& value : values_) {
      values.push_back(zero_storage(value.dtype, value.size));
      std::ranges::copy(value.number, values.back()->data);
    }
    for (const Leaf& leaf : leaves_)
      leaves.push_back(relay_node(leaf.gradient.layout, leaf.dtype, {}));
    for (const Ref<Node>& node : image_->rebuild(leaves, values)) {
      const Variable& seed = seeds_[outputs.size()];
      outputs.push_back(without_values({node, seed.layout, seed.offset}));
      seeds.push_back(zeros(seed.layout->sizes, node->dtype));
    }
  }

  Recorder traced(Recorder::Purpose::Listing);
  for (size_t i = 0; i < values.size(); ++i) {
    if (!values_[i].number.empty()) traced.declare(*values[i], TraceBuffer::Origin::Constant);
    names.emplace_back(traced.buffer_of(*values[i]), values_[i].variable);
  }
  std::vector<std::string> parameters;
  for (size_t i = 0; i < seeds.size(); ++i) {
    parameters.push_back(seeds_[i].name);
    names.push_back({traced.buffer_of(seeds[i].storage()), {seeds_[i].name, seeds[i].layout()}});
  }
  const std::vector<Edge> asked = whole_leaves(leaves);
  Sweep sweep(outputs, asked, {});
  const Tensors early = sweep.run_first_half(seeds, first_weight_);
  const size_t middle = traced.trace().instructions.size();
  const Tensors late = sweep.run_second_half();
  std::vector<std::string> results[2];
  for (size_t i = 0; i < leaves_.size(); ++i) {
    const Tensor& gradient = i < first_weight_ ? early[i] : late[i];
    if (!gradient.defined()) continue;
    results[i < first_weight_ ? 0 : 1].push_back(leaves_[i].gradient.name);
    names.emplace_back(traced.buffer_of(gradient.storage()), leaves_[i].gradient);
  }
  traced.stop();
  if (!traced.refusal().empty()) return "The backward is not shown: " + traced.refusal() + '\n';

  const size_t end = traced.trace().instructions.size();
  TraceText shown(std::move(traced.trace()), 'g');
  for (auto& [buffer, variable] : names) shown.define(buffer, std::move(variable));
  const std::string first = shown.lines(0, middle);
  return program_text("backward_input", parameters, first, results[0]) +
         program_text("backward_weight", {}, shown.lines(middle, end), results[1]);
}

Programs::Programs(Recorder& traced, std::span<const Source> sources, size_t input_count,
                   std::span<const Tensor> outputs) {
  if (!traced.refusal().empty()) {
    text_ = "The programs are not shown: " + traced.refusal() + '\n';
    return;
  }
  backward_ = std::make_unique<Backward>(traced, sources, input_count, outputs);
  std::vector<Id> buffers;
  for (const Source& source : sources) buffers.push_back(traced.buffer_of(source.tensor.storage()));
  std::vector<Access> returned;
  for (const Tensor& output : outputs) {
    if (output.defined()) returned.push_back(traced.access(output.view()));
  }

  const size_t end = traced.trace().instructions.size();
  TraceText forward(std::move(traced.trace()), 't');
  std::vector<std::string> parameters;
  for (size_t i = 0; i < sources.size(); ++i) {
    const auto& [name, tensor] = sources[i];
    forward.define(buffers[i], {name, tensor.layout(), tensor.offset()});
    if (i < input_count)
      parameters.push_back(name + ": " + type_text(tensor.dtype(), tensor.layout()));
  }
  const std::string lines = forward.lines(0, end);
  std::vector<std::string> results;
  for (const Access& access : returned) results.push_back(forward.operand(access));
  text_ = program_text("forward", parameters, lines, results);
  backward_->take_names(forward);
  // The image of a long tape is large, and its backward is cheap.
  if (is_fine_grained(History(outputs))) text();
}

Programs::Programs(Programs&&) noexcept = default;
Programs& Programs::operator=(Programs&&) noexcept = default;
Programs::~Programs() = default;

const std::string& Programs::text() {
  if (backward_) text_ += backward_->text();
  backward_.reset();
  return text_;
}

}  // namespace finegrad
