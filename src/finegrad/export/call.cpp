#include "finegrad/export/call.h"

#include <map>

#include "finegrad/export/gradients.h"
#include "finegrad/export/translate.h"
#include "finegrad/tensor/error.h"

namespace finegrad::exporting {
namespace {

Shape shape_of(const Dims& dims) { return {dims.begin(), dims.end()}; }

Walk walk_of(const Layout& layout, int64_t address) {
  return Walk::strided(shape_of(layout->sizes), shape_of(layout->strides), address);
}

// A tensor of this layout as the elements of its storage. Gaps are filled with zeros.
int64_t add_storage(Blocks& blocks, Id tensor, const Layout& layout) {
  Writer& out = blocks.out;
  const DType dtype = out[tensor].dtype;
  Term term{shape_of(layout->sizes), dtype, tensor};
  if (layout->dense || layout->numel == 0) return blocks.add({term, shape_of(layout->strides)});
  const Shape size = {layout->extent};
  const int64_t start = blocks.add(Numbered::in_order({size, dtype, filled(out, size, 0, dtype)}));
  blocks.write({Write::Store, layout->rank()}, walk_of(layout, start), {}, term);
  return start;
}

// The tensor of this layout at an address. It is a view of the block there.
Id read_tensor(Blocks& blocks, const Layout& layout, int64_t address, DType dtype,
               const std::optional<Term>& shift = {}) {
  const Walk walk = walk_of(layout, address);
  if (layout->numel == 0 && blocks.is_tensor(address)) {
    // No element leads to the block, whose history the tensor is to have.
    return blocks.out.reshape(blocks.out.none_of(blocks.at(address).tensor.term.tensor),
                              walk.shape);
  }
  return tensor_of(blocks.out, expand(blocks.out, blocks.read(walk, dtype, shift), walk.shape));
}

class CallExporter {
 public:
  // With `backwards`, for each part, the listing's own ops have no history.
  CallExporter(const CallPlan& plan, const std::vector<std::vector<BackwardPlan>>* backwards)
      : plan_(plan), source_(*plan.program->source), backwards_(backwards) {
    for (const CallPlan::Input& input : plan.inputs) {
      if (input.written != kNoId) layouts_.emplace(plan.roots[input.written].storage, input.layout);
    }
    for (const CallPlan::Output& output : plan.outputs) {
      if (output.root >= plan.inputs.size())
        layouts_.emplace(plan.roots[output.root - plan.inputs.size()].storage, output.layout);
    }
  }

  Listing run() && {
    compute();
    for (Id root = 0; root < plan_.roots.size(); ++root) roots_.push_back(root_values(root));
    for (size_t i = 0; i < plan_.parts.size(); ++i)
      backwards_ != nullptr ? attach(i) : keep_history(plan_.parts[i]);
    for (Id i = 0; i < given_.size(); ++i) write_back(i);
    Arguments results;
    for (const CallPlan::Output& output : plan_.outputs) results.emplace_back(Name{result(output)});
    return std::move(out_).finish(std::move(results));
  }

 private:
  // Part of a storage, as a tensor of its own.
  struct Window {
    Id tensor;
    int64_t start;
  };

  // Runs the plan's steps, and gives each of the program's outputs a tensor.
  void compute() {
    const plan::Request& request = source_.request;
    Order order{{}, request.outputs};
    for (Id i = 0; i < plan_.inputs.size(); ++i) order.inputs.push_back(take_input(i));
    has_history_.resize(plan_.roots.size());
    std::vector<bool> is_reached(given_.size() + request.outputs.size());
    for (const CallPlan::Part& part : plan_.parts) {
      for (const Id root : part.roots)
        has_history_[root] = is_reached[plan_.roots[root].storage] = true;
    }
    if (backwards_ == nullptr) {
      order.is_differentiated.assign(is_reached.begin() + std::ssize(given_), is_reached.end());
    } else {
      order.results.insert(order.results.end(), request.kept.begin(), request.kept.end());
    }
    const Shape addresses = translate(source_, order, blocks_);
    kept_.assign(addresses.begin() + std::ssize(request.outputs), addresses.end());
    for (size_t i = 0; i < request.outputs.size(); ++i) take_storage(addresses[i]);
  }

  plan::Location take_input(Id number) {
    const CallPlan::Input& input = plan_.inputs[number];
    const Shape shape = shape_of(input.layout->sizes);
    Id tensor =
        given_.emplace_back(out_.input(number, shape, input.dtype, input.layout->contiguous));
    if (backwards_ != nullptr && input.requires_grad) tensor = out_.detach(tensor);
    if (input.requires_grad) out_.differentiate(given_.back());
    if (input.written != kNoId) tensor = out_.clone(tensor);
    storages_.push_back(add_storage(blocks_, tensor, input.layout));
    blocks_.at(storages_.back()).is_unread = input.written != kNoId && input.layout->contiguous;
    dtypes_.push_back(input.dtype);
    return input_location(storages_.back(), input.layout->extent, number);
  }

  // The shape of a tensor that is all of this part of a storage, in the order of its memory.
  Shape shape_in_memory(Id storage, int64_t size) const {
    const auto found = layouts_.find(storage);
    if (found == layouts_.end() || !found->second->covers(size)) return {size};
    Shape sizes = shape_of(found->second->sizes);
    if (found->second->contiguous) return sizes;
    return picked(sizes, by_falling_stride(sizes, shape_of(found->second->strides)));
  }

  void take_storage(int64_t address) {
    const auto storage = static_cast<Id>(storages_.size());
    const auto [dtype, size] = plan_.program->outputs[storage - given_.size()];
    const Shape shape = shape_in_memory(storage, size);
    storages_.push_back(
        blocks_.add(Numbered::in_order({shape, dtype, blocks_.read_out(address, shape, dtype)})));
    dtypes_.push_back(dtype);
  }

  Window root_values(Id number) {
    const CallPlan::RootRecord& root = plan_.roots[number];
    const int64_t address = storages_[root.storage];
    const DType dtype = dtypes_[root.storage];
    const int64_t size = has_history_[number] ? root.size : blocks_.at(address).tensor.size();
    const Layout layout =
        Layout::contiguous(std::span<const int64_t>(shape_in_memory(root.storage, size)));
    Id tensor = read_tensor(blocks_, layout, address + root.start, dtype);
    if (!has_history_[number] && is_floating(dtype) && backwards_ == nullptr &&
        !plan_.parts.empty())
      tensor = out_.detach(tensor);
    return {tensor, root.start};
  }

  // The address that a root's storage would start at.
  int64_t address_of(const Window& window) {
    const Statement& made = out_[window.tensor];
    return blocks_.add(Numbered::in_order({made.shape, made.dtype, window.tensor})) - window.start;
  }

  // A result that has a history without depending on any input can still start a backward pass.
  void keep_history(const CallPlan::Part& part) {
    for (const Id root : part.roots) {
      Id& tensor = roots_[root].tensor;
      if (out_.has_history(tensor)) continue;
      const Id none = out_.none_of(given_[part.inputs[0]]);
      const DType dtype = out_[tensor].dtype;
      const Id zero = out_.call(".sum", {Name{none}}, {}, dtype, {{"dtype", dtype}});
      tensor = out_.call("operator.add", {Name{tensor}, Name{zero}}, out_[tensor].shape, dtype);
    }
  }

  void attach(size_t number) {
    const CallPlan::Part& part = plan_.parts[number];
    Arguments values, inputs;
    for (const Id root : part.roots) values.emplace_back(Name{roots_[root].tensor});
    for (const Id input : part.inputs) inputs.emplace_back(Name{given_[input]});
    Statement statement{Statement::Kind::Attach};
    Saved saved;
    for (const BackwardPlan& backward : (*backwards_)[number]) {
      statement.backwards.push_back(
          {backward.seeded, std::make_shared<Listing>(export_backward(part, backward, saved))});
    }
    statement.arguments = {values, inputs, saved.tensors};
    const Id all = out_.add(std::move(statement));
    for (int64_t i = 0; i < std::ssize(part.roots); ++i) {
      Id& tensor = roots_[part.roots[i]].tensor;
      tensor = out_.item(all, i, out_[tensor].shape, out_[tensor].dtype);
    }
  }

  // The tensors of the forward pass that a part's backward reads.
  struct Saved {
    Arguments tensors;
    std::unordered_map<Id, int64_t> positions;
  };

  Listing export_backward(const CallPlan::Part& part, const BackwardPlan& backward, Saved& saved) {
    const plan::Request& request = backward.source->request;
    Writer out(true);
    Blocks blocks(out);
    const auto pass = [&](Id tensor) {
      const auto [entry, is_new] = saved.positions.try_emplace(tensor, saved.tensors.size());
      if (is_new) saved.tensors.emplace_back(Name{tensor});
      return out.input(std::ssize(part.roots) + entry->second, out_[tensor].shape,
                       out_[tensor].dtype);
    };
    std::map<std::pair<DType, int64_t>, int64_t> in_arena;
    for (size_t i = 0; i < kept_.size(); ++i) {
      const TraceBuffer& buffer = source_.trace.buffers[source_.request.kept[i]];
      if (buffer.size != 0) in_arena[{buffer.dtype, plan_.program->kept[i].offset}] = kept_[i];
    }

    Order order{{}, request.outputs};
    size_t seed = 0;
    for (const TraceBuffer& buffer : inputs_of(backward.source->trace)) {
      const plan::Location& at = request.inputs[buffer.index].location;
      const Id base = at.base - plan::kFirstInput;
      int64_t address = 0;
      if (base > part.saved.size()) {
        while (!backward.seeded[seed]) ++seed;
        const Statement& root = out_[roots_[part.roots[seed]].tensor];
        const Id given = out.input(static_cast<int64_t>(seed++), root.shape, root.dtype);
        address = blocks.add(Numbered::in_order({root.shape, root.dtype, given}));
      } else if (buffer.size != 0) {
        const int64_t forward =
            base == 0 ? in_arena.at({buffer.dtype, at.offset}) : storages_[part.saved[base - 1]];
        address = blocks.adopt(blocks_, forward, buffer.size, pass);
      }
      order.inputs.push_back(input_location(address, base == 0 ? 0 : buffer.size, base));
    }
    const Shape addresses = translate(*backward.source, order, blocks);

    Arguments gradients(part.inputs.size());
    for (size_t i = 0, next = 0; i < gradients.size(); ++i) {
      const CallPlan::Input& input = plan_.inputs[part.inputs[i]];
      if (!backward.reached[i]) continue;
      const Shape shape =
          input.layout->contiguous ? shape_of(input.layout->sizes) : Shape{input.layout->extent};
      const Id own = blocks.read_out(addresses[next++], shape, input.dtype);
      gradients[i] =
          Name{read_tensor(blocks, input.layout,
                           blocks.add(Numbered::in_order({shape, input.dtype, own})), input.dtype)};
    }
    return std::move(out).finish(std::move(gradients));
  }

  void write_back(Id number) {
    const CallPlan::Input& input = plan_.inputs[number];
    if (input.written == kNoId) return;
    const Id values =
        read_tensor(blocks_, input.layout, address_of(roots_[input.written]), input.dtype);
    Id target = given_[number];
    if (input.requires_grad && !has_history_[input.written]) target = out_.detach(target);
    out_.change(".copy_", target, {Name{values}});
  }

  Id result(const CallPlan::Output& output) {
    const bool is_given = output.root < given_.size();
    const Id own = output.root - static_cast<Id>(given_.size());
    const Id storage = is_given ? output.root : plan_.roots[own].storage;
    // A view of an input follows the write to it, and so does one that has been detached.
    Id viewed = storage < given_.size() ? storage : kNoId;
    for (Id i = 0; i < given_.size() && viewed == kNoId; ++i) {
      if (plan_.inputs[i].written != kNoId &&
          plan_.roots[plan_.inputs[i].written].storage == storage)
        viewed = i;
    }
    int64_t address = 0;
    if (viewed != kNoId && (is_given || !has_history_[own])) {
      const Id tensor = given_[viewed];
      address = add_storage(blocks_, is_given ? tensor : out_.detach(tensor),
                            plan_.inputs[viewed].layout);
    } else {
      address = address_of(roots_[own]);
    }
    std::optional<Term> shift;
    if (output.shift != kNoId) {
      shift = blocks_.read(Walk::strided({}, {}, storages_[output.shift]), DType::Int64)
                  .as(Shape(output.layout->rank(), 1));
    }
    return read_tensor(blocks_, output.layout, address + output.offset, dtypes_[storage], shift);
  }

  const CallPlan& plan_;
  const plan::Source& source_;
  const std::vector<std::vector<BackwardPlan>>* backwards_;
  Writer out_{true};
  Blocks blocks_{out_};
  std::vector<Id> given_;
  Shape storages_;  // their addresses: the inputs as they came, then the program's outputs
  std::vector<DType> dtypes_;
  Shape kept_;
  std::vector<bool> has_history_;  // of each root
  std::vector<Window> roots_;
  std::unordered_map<Id, Layout> layouts_;  // of a tensor in each storage
};

}  // namespace

Listing export_call(const CallPlan& plan) { return CallExporter(plan, nullptr).run(); }

std::optional<Listing> export_call_with_backward(const CallPlan& plan,
                                                 std::span<const Tensor> examples) {
  const auto backwards = plan_backwards(plan, examples);
  if (!backwards) return {};
  return CallExporter(plan, &*backwards).run();
}

}  // namespace finegrad::exporting
