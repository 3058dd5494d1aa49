"""Tensors cross into a call and back with their memory, aliasing and history."""

import collections
import dataclasses
import gc
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import finegrad

from .scenario import ROUNDS, attempt, eager, grads, leaf, like_pytorch, same_gradients


def test_the_body_sees_native_tensors_on_the_callers_memory():
    x = torch.zeros(3)
    kind, address = eager(lambda x: (type(x), x.data_ptr()))(x)
    assert kind is not torch.Tensor
    assert address == x.data_ptr()


@like_pytorch
def test_arguments_that_finegrad_cannot_hold_still_work(jit):
    class Tagged(torch.Tensor):
        pass

    f = jit(lambda a, b: (a * 2).to_dense().float().sum() * b)
    for make in [
        lambda t: t.half(),
        lambda t: t.to_sparse(),
        lambda t: torch.complex(t, t).conj().imag,
        lambda t: t.view(1, 1, 1, 1, 1, 1, 1, 2, 2),
        lambda t: t.as_subclass(Tagged),
    ]:
        a, b = leaf(), leaf()
        yield grads(f(make(a), b).as_subclass(torch.Tensor), a, b)


@like_pytorch
def test_one_native_object_gives_one_tensor(jit):
    @jit
    def f(x):
        y = x * 2
        return y, [y], x, x.detach()

    for _ in range(ROUNDS):
        x = leaf()
        y, (again,), same, detached = f(x)
        yield y is again, same is x, detached is x, detached, detached.data_ptr() == x.data_ptr()


@like_pytorch
def test_returned_views_share_memory_and_history(jit):
    @jit
    def f(x):
        y = x.exp() + 1
        return y[0], y[:, 1], y.t()[1:].expand(2, 2, 3)

    for _ in range(ROUNDS):
        x = leaf(3, 3)
        row, column, expanded = f(x)
        row.mul_(2)
        yield grads(column * expanded, x)


@like_pytorch
def test_writes_through_overlapping_arguments_reach_every_alias(jit):
    @jit
    def f(a, b, whole):
        before = b.exp()
        a[1] = a[0] + b[2].exp()
        b *= 3
        return before + a * b + whole[1:4]

    for _ in range(ROUNDS):
        x = leaf(5)
        base = x * 1
        saved = f(base[:3], base[1:4], base)
        yield grads(saved.sum() + base, x)


@like_pytorch
def test_a_result_from_before_a_write_keeps_the_arguments_old_history(jit):
    def apart(a, b, c):
        before, other = a.clone(), c.exp()
        a[...] = other[:3]
        return before, other

    def result_after_write(a, b, c):
        before = b.clone()
        a[1] = 2
        return before, a.clone()

    def two_writes(a, b, c):
        first, second = a * 2, c * 3
        a[0], c[0] = 1, 1
        return first, second, a.sin(), c.sin()

    for body in (apart, result_after_write, two_writes):
        f = jit(body)
        for parts in [lambda t: (t[:3], t[3:]), lambda t: (t[:3] * 1,) * 2] * ROUNDS:
            x, y = leaf(6), leaf()
            arguments = (*parts(x * 1), y * 1)
            yield [grads(t, x, y, retain_graph=True) for t in (*f(*arguments), *arguments)]


@like_pytorch
def test_an_alias_imported_after_a_write_sees_its_history(jit):
    for with_history in (True, False):
        x, y = leaf(5), leaf()
        base = x * 1 if with_history else torch.ones(5)
        tail = base[2:]

        def f(head, y):
            head[2] = y[0] * head[1].item()
            first = tail + y[1]
            tail[0] += y[2]
            head[2] += y[3]
            return first + tail + head

        yield grads(jit(f)(base[:3], y).sum() + base, x, y)


@like_pytorch
def test_a_write_advances_the_version_unless_it_goes_through_data(jit):
    for write in (lambda t: t.add_(1), lambda t: t.data.add_(1), lambda t: t.detach()[0].zero_()):
        f = jit(write)
        for _ in range(ROUNDS):
            x = leaf()
            y = x * 1
            z = y.sin()
            f(y)
            yield attempt(grads, z, x), y


def test_changing_a_saved_output_is_an_error():
    y = eager(lambda x: x.exp())(leaf())
    y.add_(1)
    with pytest.raises(RuntimeError, match=r"modified by an inplace.*\[4\].*expected version 0"):
        y.sum().backward()


@like_pytorch
def test_changing_what_only_another_output_saved_is_no_error(jit):
    a, b = leaf(), leaf()
    first, second = jit(lambda a, b: (a.sin().sum(), b.sin().sum()))(a, b)
    with torch.no_grad():
        b += 1
    yield grads(first, a), attempt(grads, second, b)


@like_pytorch
def test_saved_memory_survives_new_data(jit):
    x = leaf(1000)
    y = jit(lambda x: x.sin())(x)
    x.data = x.data.clone()
    yield [torch.zeros(1000) for _ in range(8)], grads(y, x)


@like_pytorch
def test_gradients_do_not_share_memory(jit):
    f = jit(lambda a, b: a + b)
    for _ in range(ROUNDS):
        a, b, seed = leaf(), leaf(), torch.ones(4)
        for _ in range(2):
            f(a, b).backward(seed)
        yield a.grad, b.grad, seed


@like_pytorch
def test_seeds_of_any_kind(jit):
    x = leaf(2, 3)
    y = jit(lambda x: x.sin() * x[0])(x)
    seed = torch.randn(3, 2).t()
    for given in (seed, seed[0].expand(2, 3), torch.complex(seed, seed).conj().imag):
        yield torch.autograd.grad(y, x, given, retain_graph=True)
    batch = torch.randn(4, 2, 3)
    yield torch.autograd.grad(y, x, batch, retain_graph=True, is_grads_batched=True)
    yield torch.vmap(lambda row: torch.autograd.grad(y, x, row, retain_graph=True))(batch)


def test_gradcheck_and_gradgradcheck():
    f = finegrad.jit(lambda x, w: torch.stack([(x[i] * w).tanh().sum() * x[0] for i in range(3)]))
    inputs = leaf(3, dtype=torch.float64), leaf(2, dtype=torch.float64)
    assert torch.autograd.gradcheck(f, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(f, inputs)


@like_pytorch
def test_second_order_after_the_argument_changed(jit):
    f = jit(lambda a: a.exp())
    x = leaf()
    a = x * 2
    y = f(a)
    a.mul_(3)
    _, (slope,) = grads(y, x, create_graph=True)
    yield grads(slope * y, x)


@like_pytorch
def test_leaves_made_inside_are_leaves_outside(jit):
    @jit
    def f(x):
        kept, dropped = x.detach().clone().requires_grad_(), torch.ones(4, requires_grad=True)
        return kept, (kept * kept).sum(), dropped * 2

    for _ in range(ROUNDS):
        kept, loss, other = f(leaf())
        loss.backward()
        other.sum().backward()
        yield kept.is_leaf, kept.grad, other


test_gradients_turned_on_inside = same_gradients(
    torch.no_grad()(lambda x: torch.enable_grad()(torch.sin)(x))
)


@like_pytorch
def test_leaked_tensors_become_torch_tensors_wherever_they_are(jit):
    @dataclasses.dataclass(slots=True)
    class Slotted:
        value: object = None

    class Plain:
        shared = None

    slotted, plain, queue, members, keyed = Slotted(), Plain(), collections.deque(), set(), {}
    hidden = weakref.ref(far := Plain())

    def f(x):
        nonlocal cell
        slotted.value, plain.value, Plain.shared, cell = x * 1, (x * 2, [x * 3]), x * 4, x * 5
        queue.append(x * 6)
        members.add(x * 7)
        keyed[x * 8] = x * 9
        hidden().value = {"deep": (x * 10,)}
        plain.value[0].note = "kept"

    cell, x = None, leaf()
    jit(f)(x)
    found = [slotted.value, plain.value[0], *plain.value[1], Plain.shared, cell, *queue, *members]
    found += [*keyed, keyed[next(iter(keyed))], *far.value["deep"]]
    yield [type(t) for t in found], plain.value[0].note, grads(torch.stack(found), x)


@like_pytorch
def test_a_tensor_in_a_suspended_generator_goes_on_working(jit):
    def powers(y):
        while True:
            y = y * y
            yield y

    x = leaf()
    rest = jit(lambda x: powers(x * 0.5))(x)
    yield grads(next(rest) + next(rest), x)


@like_pytorch
def test_an_exception_keeps_the_writes_and_leaks_before_it(jit):
    kept = []

    def f(acc, x):
        acc += x * x
        kept.append(x.sin())
        raise ValueError

    x, acc = leaf(), torch.zeros(4)
    yield attempt(jit(f), acc, x), type(kept[0]), grads(acc + kept[0], x)


@pytest.mark.parametrize("backward", [False, True])
def test_a_graph_is_freed_without_the_collector(backward):
    def update(acc, x):
        acc += x.exp()
        return acc * acc

    gc.collect()
    gc.disable()
    try:
        w = nn.Parameter(torch.ones(4))
        acc = w * 1
        result = eager(update)(acc, w)
        if backward:
            result.sum().backward()
        acc += result
        references = weakref.ref(w), weakref.ref(acc), weakref.ref(result)
        del w, acc, result
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_the_interpreter_exits_cleanly_with_graphs_alive():
    program = """if True:
        import torch, finegrad
        x = torch.ones(3, requires_grad=True)
        f = finegrad.jit(lambda x: torch.special.bessel_j0(x).detach() * x.erfinv().sin())
        kept = [f(x * 0.5) for _ in range(5)]
        torch.kept = torch.autograd.grad(kept[0].sum(), x, create_graph=True)
    """
    folder = Path(finegrad.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


@like_pytorch
def test_an_argument_is_a_key_of_an_outside_dict(jit):
    x, other = leaf(), leaf()
    scales = {x: 2.0, other: 3.0}
    f = jit(lambda a: a * scales[a] + (a in scales) + (a in {other}))
    for argument in [x] * ROUNDS + [other]:
        yield f(argument)
    yield attempt(jit(lambda a: bool(a == a)), x)


@like_pytorch
def test_a_result_can_grow(jit):
    f = jit(lambda x: (x * 2, x[1:].exp()))
    for _ in range(ROUNDS):
        grown, target = f(torch.randn(4))
        yield grown.resize_(6)[:4], torch.ones(9, out=target.resize_(0))
