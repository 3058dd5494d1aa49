"""PyTorch's entry points lead to finegrad inside a body, and nowhere else."""

import builtins
import concurrent.futures
import signal
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable, forward_ad
from torch.utils.checkpoint import checkpoint

import finegrad

from .scenario import ROUNDS, eager, grads, leaf, like_pytorch, same_gradients


def swapped_names():
    owners = builtins, torch, torch._C, F, nn.Module, torch.autograd.Function, nn.Parameter
    return [dict(vars(owner)) for owner in (*owners, torch.autograd.Function.__base__)]


def is_native(value):
    return type(value) is finegrad._native.Tensor


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_everything_is_restored_after_an_exception(error):
    def fail(x):
        nn.ReLU()(x)
        if error is KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)
        raise error

    eager(lambda x: x)(leaf())
    before = swapped_names()
    with pytest.raises(error):
        eager(fail)(leaf())
    assert swapped_names() == before
    assert type(torch.zeros(1)) is type(torch.FloatTensor([1])) is torch.Tensor
    assert not torch.overrides.has_torch_function((torch.zeros(1),))


def test_every_spelling_of_an_op_runs_natively():
    w, tanh, relu, layer = leaf(), torch.tanh, F.relu, nn.Linear(4, 4)

    def f(x):
        results = [tanh(w), relu(w), w[0], w * 2, 2 - w, w.sum(), w.T if w.dim() > 1 else layer(w)]
        results += [torch.Tensor.sum(x), Variable(x), torch.LongTensor([1]), torch.zeros(1)]
        return [is_native(result) for result in results], tanh is torch.tanh, relu is F.relu

    f = eager(f)
    assert f(leaf()) == ([True] * 11, True, True)
    assert not finegrad.explain(f).fallbacks


def test_a_callable_kept_from_a_body_works_afterwards():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * 2)

    layer = nn.Tanh()
    check, apply, call = eager(lambda: (isinstance, Double.apply, layer.__call__))()
    x = leaf()
    assert check(x, torch.Tensor)
    assert torch.equal(call(x), x.tanh())
    assert torch.autograd.grad(apply(x).sum(), x)[0].tolist() == [2] * 4


def test_other_threads_get_pytorch_while_a_body_runs():
    seen = []

    def elsewhere():
        x = leaf()
        seen.extend([torch.tanh(x), x[0] * 2, nn.Linear(4, 1)(x), torch.zeros(1), Variable(x)])

    def body(x):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()

    eager(body)(leaf())
    assert [type(value) for value in seen] == [torch.Tensor] * 5


@like_pytorch
def test_a_thread_pool_inside_the_body(jit):
    w = leaf(3)

    def work(row):
        with torch.no_grad():
            scale = row.sum()
        return torch.special.i0(F.softmax(row * w, 0)) * scale

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        f = jit(lambda x: list(pool.map(work, x)))
        for _ in range(ROUNDS):
            x = leaf(8, 3)
            rows = f(x)
            yield [type(row) for row in rows], grads(torch.stack(rows), x, w)


@like_pytorch
def test_type_checks(jit):
    def f(x, p, n):
        kinds = torch.Tensor, nn.Parameter, Variable, torch.FloatTensor, torch.LongTensor, int
        return [[isinstance(t, kind) for kind in kinds] for t in (x, p, n, x[0] * p, n + 1)]

    yield jit(f)(leaf(), nn.Parameter(leaf()), torch.arange(4))


@like_pytorch
def test_old_idioms(jit):
    @jit
    def f(x):
        v = Variable(x.data * 2, requires_grad=True)
        (v * v).sum().backward()
        parts = torch.FloatTensor([v.data[0], v.grad[1]]), torch.Tensor([x.data[2], 1.0])
        filled = torch.FloatTensor(2, 2).fill_(1)
        return parts, filled, np.sum([x.data[0], x.data[1]]).item(), f"{x[0]:.3f} {x.data}"

    for _ in range(ROUNDS):
        yield f(leaf())


@like_pytorch
def test_a_module_built_inside_has_parameters(jit):
    def f(x):
        layer = nn.Linear(4, 2)
        return layer, layer(x)

    x = leaf()
    layer, y = jit(f)(x)
    yield type(layer.weight), grads(y, x, *layer.parameters())


def under(context):
    def f(x):
        before = x.sin()
        with context():
            inside = (before @ before.t() + torch.ones(1)) * (torch.arange(3) / 3)
        return before.exp() * inside.float().clone() * inside.element_size()

    return same_gradients(f, (3, 3))


class DefaultDouble:
    def __enter__(self):
        torch.set_default_dtype(torch.float64)

    def __exit__(self, *error):
        torch.set_default_dtype(torch.float32)


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {})) * (2 if func is torch.ones else 1)


test_autocast_inside = under(lambda: torch.autocast("cpu", dtype=torch.bfloat16))
test_inference_mode_inside = under(torch.inference_mode)
test_default_dtype_inside = under(DefaultDouble)
test_function_mode_inside = under(Doubling)
test_default_device_inside = under(lambda: torch.device("cpu"))
test_saved_tensor_hooks_inside = under(
    lambda: torch.autograd.graph.saved_tensors_hooks(torch.round, lambda t: t)
)
test_vmap_inside = same_gradients(lambda x: torch.vmap(lambda row: row * x[0])(x * 2), (3, 3))
test_func_grad_inside = same_gradients(
    lambda x: torch.func.grad(lambda v: (v.sin() * x).sum())(x * 2) + 1
)
test_func_jacobians_inside = same_gradients(
    lambda x: torch.func.jacrev(torch.sin)(x * 2) + torch.func.jacfwd(torch.cos)(x * 3)
)


def tangent_of_square(x):
    y = x * 2
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(y, x.exp()) ** 2).tangent


test_forward_mode_inside = same_gradients(tangent_of_square)


def test_native_ops_resume_after_a_mode_that_only_pytorch_has():
    def f(x):
        with torch.autocast("cpu"):
            inside = is_native(x * 2)
        return inside, is_native(x * 2)

    assert eager(f)(leaf()) == (False, True)


@like_pytorch
def test_checkpoint_inside(jit):
    net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Tanh())
    for reentrant in (False, True):
        f = jit(lambda x: checkpoint(net, x * 2, use_reentrant=reentrant) * x)
        for _ in range(ROUNDS):
            x = leaf()
            f(x).sum().backward()
            yield x.grad, net[0].weight.grad


@like_pytorch
def test_module_hooks(jit):
    seen, layer = [], nn.Linear(4, 2)
    layer.register_forward_pre_hook(lambda module, args: (args[0] * 2,))
    layer.register_forward_hook(lambda module, args, out: seen.append(out))
    f = jit(lambda x: layer(x.sin()) * 3)
    for step in range(4):
        if step == 2:
            layer.register_full_backward_hook(lambda m, gin, gout: seen.append(gout) or gin)
        x = leaf()
        yield grads(f(x), x, layer.weight), seen


@like_pytorch
def test_a_missing_module_attribute(jit):
    class Layer(nn.Module):
        def forward(self, x):
            return getattr(self, "absent", 2) * x

    yield jit(Layer())(leaf())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@like_pytorch
def test_scripted_and_compiled_code_inside(jit):
    layer = nn.Linear(4, 4)
    traced = torch.jit.trace(torch.sin, torch.ones(4))
    for inner in (torch.jit.script(layer), torch.compile(layer, backend="eager"), traced):
        f = jit(lambda x: inner(x * 2) * x)
        for _ in range(ROUNDS):
            x = leaf()
            yield grads(f(x), x, layer.weight)


@like_pytorch
def test_a_function_that_dispatches_itself_may_capture_tensors(jit):
    w = leaf()

    @torch.overrides.wrap_torch_function(lambda x: (x,))
    def scaled(x):
        return x * w

    f = jit(lambda x: scaled(x * 2))
    for _ in range(ROUNDS):
        x = leaf()
        yield grads(f(x), x, w)


def test_a_module_loaded_by_a_body_sees_the_originals(tmp_path, monkeypatch):
    source = "import torch\nkept = isinstance, type(torch.zeros(1))\n"
    (tmp_path / "loaded_by_a_body.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    kept, check = eager(
        lambda: (__import__("loaded_by_a_body").kept, isinstance(leaf(), torch.Tensor))
    )()
    assert kept[1] is torch.Tensor
    assert check
    assert kept[0] is isinstance or len(sys._current_frames()) > 1


def construct(x):
    class Tagged(torch.Tensor):
        pass

    torch.testing.assert_close(x * 2, x + x)
    return torch.Tensor(x * 2) * Tagged(x * 3).as_subclass(torch.Tensor) + torch.Tensor(
        [1, 2, 3, 4]
    )


test_the_tensor_class_as_a_constructor = same_gradients(construct)


@like_pytorch
def test_threads_of_a_body_write_while_others_hand_over(jit):
    w = leaf(3)

    def f(x):
        rows = [torch.zeros(3) for _ in x]

        def work(i):
            for _ in range(4):
                rows[i] += torch.special.i0(x[i] * w * 0.1) * (x[i] > 0).byte()
                assert isinstance(rows[i], torch.Tensor)

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(len(x))))
        return torch.stack(rows)

    f = jit(f)
    for _ in range(ROUNDS):
        x = leaf(24, 3)
        yield grads(f(x), x)


@like_pytorch
def test_a_thread_of_a_body_uses_a_torch_tensor_that_was_written(jit):
    def f(x):
        def work(row):
            own = torch.zeros(3)
            own[1] = row[0]
            own += row
            return own.sin() * shared.exp()

        shared.add_(x[0])
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            return torch.stack(list(pool.map(work, x)))

    f = jit(f)
    for _ in range(ROUNDS):
        x, shared = leaf(4, 3), torch.zeros(3)
        yield grads(f(x), x)


@like_pytorch
def test_a_thread_of_the_body_enters_a_mode(jit):
    def in_autocast(a, b):
        with torch.autocast("cpu"):
            return a @ b

    def in_inference_mode(a, b):
        with torch.inference_mode():
            return a @ b

    def f(pool, work, x):
        a, b = x * 2, x.sin()
        made = pool.submit(work, a, b).result()
        return made.dtype, made.is_inference(), made.clone().float() + a @ b

    def for_good():
        torch.set_autocast_enabled("cpu", True)

    for start, work in [(None, in_autocast), (None, in_inference_mode), (for_good, torch.mm)]:
        with concurrent.futures.ThreadPoolExecutor(1, initializer=start) as pool:
            pool.submit(int).result()
            x = leaf(3, 3)
            dtype, is_inference, y = jit(f)(pool, work, x)
            yield dtype, is_inference, grads(y, x)


@like_pytorch
def test_higher_order_control_flow(jit):
    w = leaf()

    def f(x):
        y = x * w
        return torch.cond(x.sum() > 0, lambda t: t.sin() * y, lambda t: t * w, (x,))

    def plain(x):
        return x.sin() * x * w if x.sum() > 0 else x * w

    decorated = jit(f)
    for _ in range(ROUNDS):
        x = leaf()
        # PyTorch's own would start its compiler.
        yield grads((plain if decorated is f else decorated)(x), x, w)
