#include "native/call/imports.h"

#include "finegrad/ops/create.h"
#include "finegrad/ops/views.h"
#include "finegrad/ops/write.h"
#include "native/call/placement.h"
#include "native/call/write_observer.h"

namespace finegrad::python {
namespace {

bool is_leaf(nb::handle real) { return nb::getattr(real, FINEGRAD_NAME("is_leaf")).is(Py_True); }

// The tensor whose history a write to `real` changes.
nb::object autograd_base(nb::handle real) {
  nb::object base = nb::getattr(real, FINEGRAD_NAME("_base"));
  return base.is_none() ? nb::borrow(real) : base;
}

// PyTorch does not count the pieces of `unsafe_chunk` as views, so no later write rebases them.
nb::object take_snapshot(nb::handle real, const Layout& layout) {
  const TorchGradMode recording(true);
  if (layout->rank() == 0 || layout->numel == 0) return call_method(real, FINEGRAD_NAME("clone"));
  return real.attr(FINEGRAD_NAME("unsafe_chunk"))(1)[0];
}

std::shared_ptr<Source> make_source(nb::handle real, const Layout& layout) {
  auto source = std::make_shared<Source>();
  source->real = nb::borrow(real);
  if (!is_leaf(real)) {
    source->has_history = !is_leaf(autograd_base(real));
    source->snapshot = take_snapshot(real, layout);
  }
  return source;
}

int64_t offset_within(const Import& view, const Import& base) {
  return (view.memory.data - base.memory.data) / size_of(base.memory.dtype);
}

void link_overlapping(Import& a, Import& b) {
  if (&a == &b || !a.memory.array().overlaps(b.memory.array())) return;
  if (std::ranges::find(a.overlapping, &b) != a.overlapping.end()) return;
  a.overlapping.push_back(&b);
  b.overlapping.push_back(&a);
  refuse_replay("it writes to a tensor that overlaps another");
}

// After any write to its base PyTorch gives a view a new history, without the hooks of the old one.
void renew_history(Import& import) {
  Root& root = import.value.root();
  if (!import.source || !import.source->snapshot || import.is_renewed || import.is_copy() ||
      source_of(root.node.get()) != import.source.get()) {
    return;
  }
  import.is_renewed = true;
  {
    const Quiet quiet;
    if (autograd_base(import.real).is(import.real)) return;
  }
  refuse_replay("it writes, without gradients, to the memory of a view that requires one");
  const auto earlier = std::exchange(import.source, std::make_shared<Source>(*import.source));
  earlier->real.reset();
  root.node = make_leaf(detach(import.value), import.source).root().node;
}

}  // namespace

void Loan::before_write(Root& /*root*/, bool /*recorded*/) {
  if (import != nullptr) import->owner->before_write(*import);
}

void Loan::after_write(Root& root, bool recorded) {
  Mirrored::after_write(root, recorded);
  is_newer = !is_on_host;
  if (import != nullptr) return import->owner->after_write(*import, root, recorded);
  if (root.kind == Root::Kind::Unversioned) return;
  const nb::gil_scoped_acquire gil;
  const Quiet quiet;
  pytorch.increment_version(nb::make_tuple(alias));
}

Import* Imports::add(PyObject* real) {
  Import made;
  {
    const Quiet quiet;
    std::optional<Memory> memory = memory_of(real);
    const bool is_remote = !memory;
    if (is_remote) memory = remote_memory_of(real);
    if (!memory) return nullptr;
    made.memory = std::move(*memory);
    made.version = version_of(real);
    made.value = borrow(made.memory.data, made.memory.layout, made.memory.dtype,
                        std::make_unique<Loan>(call_method(real, FINEGRAD_NAME("detach"))));
    made.storage = Ref(&made.value.storage());
    made.loan().is_on_host = !is_remote;
    if (placement && !is_remote) placement->note_host_tensor();
    const bool requires_grad = nb::getattr(real, FINEGRAD_NAME("requires_grad")).is(Py_True);
    if (is_remote && (!defers_fetching || (requires_grad && made.memory.layout->may_overlap())))
      placement->fetch(*this, &made);
    if (requires_grad) {
      made.source = make_source(real, made.memory.layout);
      made.value = make_mirrored_leaf(made.value, made.source);
    }
  }
  // PyTorch released the GIL meanwhile, so another thread of the body may have been quicker.
  if (Import* known = find(real)) return known;
  made.owner = this;
  made.real = nb::borrow(real);
  made.object = wrapped(made.value);
  as_native(made.object.ptr())->real = Py_NewRef(real);
  Import& import = all_.emplace_back(std::move(made));
  import.loan().import = &import;
  by_identity_.emplace(real, &import);
  if (!any_written_) return &import;
  for (Import& other : all_) {
    if (other.written) link_overlapping(other, import);
  }
  for (Import* other : std::vector(import.overlapping)) {
    if (other->recorded || other->base != nullptr) share_history(*other);
  }
  return &import;
}

void Imports::clear() {
  for (Import& import : all_) {
    import.loan().import = nullptr;
    if (import.source && import.source->snapshot) import.source->real.reset();
  }
  by_identity_.clear();
  any_written_ = false;
  if (placement) placement->forget();
  // Dropping a tensor can run any Python code, which must find the list empty.
  std::list<Import>().swap(all_);
}

void Imports::before_write(Import& target) {
  if (!target.written) {
    if (write_observer != nullptr) (*write_observer)(target.real);
    for (Import& other : all_) link_overlapping(target, other);
  }
  for (Import* other : target.overlapping) protect_saved(*other->storage);
}

void Imports::after_write(Import& target, const Root& root, bool recorded) {
  any_written_ = target.written = true;
  for (const Import* other : target.overlapping) other->loan().refresh();
  target.versioned |= root.kind != Root::Kind::Unversioned;
  if (!recorded && root.kind != Root::Kind::Unversioned) {
    renew_history(target);
    for (Import* other : target.overlapping) renew_history(*other);
  }
  if (!recorded || &root != &target.value.root()) return;
  target.recorded = true;
  if (!target.overlapping.empty()) share_history(target);
}

// As in PyTorch, a write through one view of a base changes the history of all its views. They all
// move to one node, that of the base's own import.
void Imports::share_history(Import& written) {
  if (sharing_) return;
  const Flag sharing(sharing_);
  std::vector<Import*> family;
  nb::object base_tensor;
  {
    const Quiet quiet;
    base_tensor = autograd_base(written.real);
    for (Import& other : all_) {
      if (autograd_base(other.real).is(base_tensor)) family.push_back(&other);
    }
  }
  if (family.size() == 1) return;
  Import* base = find(base_tensor.ptr());
  if (base == nullptr) family.push_back(base = add(base_tensor.ptr()));
  const auto is_unfit = [&](const Import* member) {
    return member->is_copy() || member->memory.dtype != base->memory.dtype;
  };
  if (base == nullptr || std::ranges::any_of(family, is_unfit)) {
    fail("in-place write: expected tensors that share memory to be plain views of one tensor, got ",
         "an expanded view or another dtype; clone one of them before the call");
  }
  Root& shared = base->value.root();
  if (written.base == base && written.value.root().origin == offset_within(written, *base) &&
      written.value.root().node->size == base->storage->size) {
    shared.node = written.value.root().node;
  }
  const GradMode recording(true);
  for (Import* member : family) {
    if (member == base || !std::exchange(member->recorded, false)) continue;
    if (member->value.root().node == shared.node) continue;
    assign(Tensor(Ref(&shared), member->memory.layout, offset_within(*member, *base)),
           member->value);
  }
  any_written_ = base->written = base->recorded = true;
  for (Import* member : family) {
    member->base = base;
    // Their views now meet on one node, and need labels that no others have.
    member->storage->views = std::max(member->storage->views, Lineage::kAnonymous);
    member->value.root().node = shared.node;
    member->value.root().origin = offset_within(*member, *base);
    link_overlapping(*base, *member);
  }
}

}  // namespace finegrad::python
