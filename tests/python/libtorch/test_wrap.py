"""A wrapped function gives what libtorch gives, eagerly and replayed, or a clear error."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from . import ops
from .programs import Wrapped

CALLS = 4  # eager, recorded, replayed, and with a backward plan


@pytest.fixture(params=["eager", "jit"])
def wrap(request):
    return lambda body: Wrapped(body, request.param == "jit")


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def agree(wrap, body, scenario):
    """`scenario` calls the function that it is given, and returns tensors to compare."""
    wrapped = wrap(body)
    for seed in range(CALLS):
        outcomes = []
        for function in (wrapped, body):
            torch.manual_seed(seed)
            outcomes.append(scenario(function))
        assert_close(*outcomes)
    return wrapped


def gradients(outputs, inputs, **options):
    """Of a weighted sum, so that a misplaced element shows."""
    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    total = sum((y * torch.randn(y.shape, dtype=y.dtype)).sum() for y in outputs)
    return torch.autograd.grad(total, inputs, allow_unused=True, **options)


def recurrence(x, w):
    h = x[0]
    for i in (1, 2):
        h = (w.matmul(h) + x[i]).tanh()
    return h


LAYOUTS = {
    "plain": lambda base: base[:3, :3].clone(),
    "offset": lambda base: base.view(-1)[5:14].view(3, 3),
    "transposed": lambda base: base.view(-1)[:9].view(3, 3).t(),
    "gapped": lambda base: base[::2, 1::2],
    "expanded": lambda base: base[1, :3].expand(3, 3),
    "windows": lambda base: base[0, :5].unfold(0, 3, 1),
    "one of several": lambda base: base.view(4, 3, 3).unbind()[2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_argument_of_any_layout_and_its_base_get_their_gradients(wrap, layout):
    def scenario(f):
        base, w = leaf(6, 6), leaf(3, 3)
        x = LAYOUTS[layout](base)
        y = f(x, w)
        return y, gradients(y, (base, x, w))

    agree(wrap, recurrence, scenario)


def test_jit_replays_with_new_indices_and_follows_a_branch():
    f = Wrapped(lambda x, y, k: x[k].larger(y), replays=True)
    x, y = torch.tensor([[1.0], [2.0], [-1.0]], requires_grad=True), torch.tensor([0.5])
    assert [f(x, y, torch.tensor(k)).item() for k in (0, 0, 1)] == [1, 1, 4]
    assert f.reason == ""
    assert f(x, y, torch.tensor(2)).item() == 0.25
    assert f.reason != ""


def test_a_call_is_one_node_and_takes_numbers_and_lists():
    for factor in (2.0, 2.0, 2.0, 3.0):
        x, a, b = leaf(2), leaf(2), leaf(2)
        y = ops.weigh(x, [a, b], factor)
        assert y.grad_fn.name() == "FinegradBackward"
        assert {id(node.variable) for node, _ in y.grad_fn.next_functions} == {*map(id, (x, a, b))}
        expected = x * factor + (a + b) * b
        assert_close(y, expected)
        assert_close(*(torch.autograd.grad(z.sum(), (x, a, b)) for z in (y, expected)))


def test_arguments_may_repeat_overlap_be_empty_or_be_missing(wrap):
    def scenario(f):
        x, nothing = leaf(4), leaf(0, 3)
        outputs = [f(x, x, nothing, None), f(x[:3], x[1:], nothing, x)]
        return outputs, gradients(outputs, (x, nothing))

    agree(wrap, lambda a, b, empty, unused: a * b + empty.sum(), scenario)
    assert wrap(lambda missing: missing)(None) is None


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.int64, torch.float32])
def test_each_dtype_goes_in_and_out(wrap, dtype):
    agree(wrap, lambda x: x * x, lambda f: f(torch.randint(0, 3, (5,)).to(dtype)))


def test_factories_use_libtorchs_default_dtype(wrap):
    f = wrap(lambda x: x.ones())
    torch.set_default_dtype(torch.float64)
    try:
        assert f(leaf(1)).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_onednn_and_map_work_beside_libtorchs_own(wrap):
    f = wrap(lambda x, w: x.conv2d(w).mapped_tanh())
    for _ in range(CALLS):
        x, w = (t.detach().float().requires_grad_() for t in (leaf(4, 2, 5, 5), leaf(3, 2, 2, 2)))
        got, expected = f(x, w), torch.conv2d(x, w).tanh()
        assert_close(got, expected)
        assert_close(*(torch.autograd.grad(y.sum(), (x, w)) for y in (got, expected)))


def test_a_result_that_views_an_argument_is_libtorchs_view_of_it(wrap):
    def scenario(f):
        source = leaf(3, 4)
        x = source.clone()[1:]
        same, row, detached = f(x)
        assert same is x
        assert row.data_ptr() == x[1].data_ptr()
        assert not detached.requires_grad
        row.mul_(2)
        return x, detached, gradients([x, row], source)

    agree(wrap, lambda x: (x, x[1], x.detach()), scenario)


def several_views(x):
    y = x + x
    return y[1], y, y.transpose(0, 1), y.detach(), y


def two_rows(x):
    y = x + x
    return y[1], y[2].expand(2, 3), y[1].narrow(0, 1, 2)


@pytest.mark.parametrize("body", [several_views, two_rows, lambda x: ((x + x)[0].expand(2, 3),)])
def test_results_that_share_memory_share_later_writes_and_their_history(wrap, body):
    def scenario(f):
        x, w = leaf(3, 3), leaf()
        outputs = f(x)
        outputs[0][-1].mul_(w)
        return outputs, gradients(outputs, (x, w))

    agree(wrap, body, scenario)


def test_a_result_can_be_resized(wrap):
    agree(wrap, lambda x: x + x, lambda f: f(torch.randn(3)).resize_(1000)[:3])


def test_a_custom_function_that_returns_its_input_keeps_its_backward(wrap):
    f = wrap(lambda x: x.pass_through())
    for _ in range(CALLS):
        x = leaf(2)
        assert torch.autograd.grad(f(x).sum(), x)[0].tolist() == [3, 3]


def shared_work(x, w, z):
    h = (x * w).tanh()
    return h, (h * h).sum(), (h * z).log(), x.gt(w)


@pytest.mark.parametrize("used", [[0], [1], [0, 1]])
def test_an_unused_output_adds_nothing_not_even_a_nan(wrap, used):
    def scenario(f):
        inputs = leaf(3), leaf(3), torch.zeros(3, dtype=torch.float64, requires_grad=True)
        outputs = f(*inputs)
        assert not outputs[3].requires_grad
        return gradients([outputs[i] for i in used], inputs)

    agree(wrap, shared_work, scenario)


def test_independent_outputs_run_backward_apart(wrap):
    def scenario(f):
        x, w = leaf(3), leaf(3)
        for y in f(x.exp(), w.exp()):
            y.sum().backward()
        return x.grad, w.grad

    agree(wrap, lambda a, b: (a.tanh(), b * b), scenario)


def test_gradients_accumulate_in_memory_of_their_own(wrap):
    def scenario(f):
        x, w, seed = leaf(3), leaf(3), leaf(3).detach()
        for _ in range(3):
            f(x, w).backward(seed)
        return x.grad, w.grad, seed

    agree(wrap, lambda a, b: a + b, scenario)


def test_a_seed_may_be_sparse_or_lazily_zero(wrap):
    def scenario(f):
        x, y = leaf(4, 2), leaf(2)
        torch.embedding(f(x), torch.tensor([1, 3]), sparse=True).sum().backward()
        f(y).sgn().sum().backward()
        return x.grad.to_dense(), y.grad

    agree(wrap, lambda x: x + x, lambda f: scenario(lambda x: f(x * 1)))


def test_a_second_backward_needs_retain_graph(wrap):
    f = wrap(recurrence)
    for _ in range(CALLS):
        x = leaf(3, 3)
        total = f(x, leaf(3, 3)).sum()
        first = torch.autograd.grad(total, x, retain_graph=True)
        assert_close(torch.autograd.grad(total, x), first)
        with pytest.raises(RuntimeError, match="a second time"):
            total.backward()


def test_gradients_have_gradients(wrap):
    f = wrap(recurrence)
    assert torch.autograd.gradcheck(f, (leaf(3, 3), leaf(3, 3)))
    assert torch.autograd.gradgradcheck(f, (leaf(3, 3), leaf(3, 3)))


@pytest.mark.parametrize("layout", ["plain", "gapped", "expanded"])
def test_a_gradient_penalty_and_a_third_derivative_are_right(wrap, layout):
    def scenario(f):
        base, w = leaf(6, 6), leaf(3, 3)
        loss = f(LAYOUTS[layout](base.sin()), w).exp().sum()
        (slope,) = torch.autograd.grad(loss, base, create_graph=True)
        (curve,) = gradients(slope, w, create_graph=True)
        (loss + slope.square().sum() + curve.square().sum()).backward()
        return base.grad, w.grad

    agree(wrap, recurrence, scenario)


def test_the_body_may_take_gradients_of_its_own(wrap):
    def body(x, w):
        t = x.leaf()
        return (t * t * w).sum().grad(t)

    f = wrap(body)
    for _ in range(CALLS):
        x, w = leaf(3), leaf(3)
        f(x, w).sum().backward()
        assert x.grad is None
        assert_close(w.grad, 2 * x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_nothing_is_recorded_and_a_leaf_may_be_written(wrap, mode):
    def scenario(f):
        x, w = leaf(3), leaf(1).expand(3)
        with mode():
            y = f(x, w)
        return x, x._version > 0, y, y.requires_grad, y.is_inference()

    agree(wrap, lambda x, w: x.add_(w) * w, scenario)


def test_an_inference_tensor_may_be_saved_but_not_written(wrap):
    with torch.inference_mode():
        x = torch.ones(2, dtype=torch.float64)
    w = leaf(2)
    y = wrap(lambda x, w: x * w)(x, w)
    with pytest.raises(RuntimeError, match="inference tensor"):
        wrap(lambda x: x.add_(x))(x)
    with torch.inference_mode():
        x *= 5
    assert torch.autograd.grad(y.sum(), w)[0].tolist() == [1, 1]


def fill_in(x, w):
    x[1].copy_(x[0].clone() * w[0])
    x[2].add_(w[1])
    return x[1].tanh()


@pytest.mark.parametrize("has_history", [False, True])
@pytest.mark.parametrize("layout", ["plain", "offset", "transposed", "gapped"])
def test_a_write_reaches_the_argument_its_base_and_their_histories(wrap, layout, has_history):
    def scenario(f):
        source, w = leaf(6, 6), leaf(2, 3)
        base = source * 2 if has_history else source.detach().clone()
        x = LAYOUTS[layout](base)
        y = f(x, w)
        return base, x, y, gradients([base, x, y], (source, w))

    agree(wrap, fill_in, scenario)


def test_two_columns_of_one_matrix_may_both_be_written(wrap):
    def scenario(f):
        source, w = leaf(3, 2), leaf(3)
        base = source.clone()
        y = f(base[:, 0], base[:, 1], w)
        return base, gradients([base, y], (source, w))

    agree(wrap, lambda a, b, w: a.add_(w) * b.add_(a), scenario)


def test_a_write_spoils_no_value_that_the_body_saved(wrap):
    x, w = leaf(3), leaf(3)
    y, _ = wrap(lambda x, w: (x * w, x.mul_(x)))(x.clone(), w)
    assert_close(torch.autograd.grad(y.sum(), w)[0], x)


def test_libtorch_notices_a_write_to_what_it_saved(wrap):
    x = torch.ones(2)
    y = x * leaf(2)
    wrap(lambda x: x.add_(x))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("changed", ["argument", "result", "storage"])
def test_backward_notices_a_change_to_what_it_saved(wrap, changed):
    f = wrap(lambda x, w: (x * w).tanh())
    f(torch.ones(2, dtype=torch.float64), leaf(2))
    for _ in range(CALLS):
        x, w = torch.ones(2, dtype=torch.float64), leaf(2)
        y = f(x, w)
        if changed == "storage":
            x.untyped_storage().resize_(0)
        else:
            (x[0] if changed == "argument" else y).add_(1)
        if f.reason == "it was being recorded" and changed != "result":  # on copies
            assert_close(torch.autograd.grad(y.sum(), w)[0], 1 - w.tanh() ** 2)
            continue
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_what_a_backward_does_not_read_may_change(wrap):
    def scenario(f):
        x, shift = leaf(3), torch.ones(3)
        a, b = f(x, shift)
        for changed in (shift, a, b):
            changed.mul_(2)
        return gradients(a, x)

    agree(wrap, lambda x, shift: (x + shift, x.tanh()), scenario)


def in_no_grad(x):
    with torch.no_grad():
        return x[:2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda x: (x, leaf(4)), "a leaf that requires a gradient"),
        (lambda x: (x[:2], leaf(2)), "a leaf that requires a gradient"),
        (lambda x: (x.clone().chunk(2)[0], leaf(2)), "as one of several"),
        (lambda x: (in_no_grad(x.detach()), leaf(2)), "made without gradients"),
        (lambda x: (x.detach()[:3], x.detach()[1:]), "shares elements with another"),
        (lambda x: (x.clone().expand(2, 4), leaf(2, 4)), "elements overlap"),
    ],
)
def test_a_write_that_libtorch_could_not_follow_is_refused_and_changes_nothing(
    wrap, arguments, cause
):
    x, y = arguments(leaf(4))
    before = x.clone()
    with pytest.raises(RuntimeError, match=cause):
        wrap(lambda x, y: x[0].add_(y[0]))(x, y)
    assert_close(x, before)


def test_the_writes_before_an_exception_keep_their_history(wrap):
    x, w = torch.zeros(2, dtype=torch.float64), leaf(2)
    with pytest.raises(RuntimeError, match="thrown in forward"):
        wrap(lambda x, w: x.add_(w * w).throw())(x, w)
    assert_close(torch.autograd.grad(x.sum(), w)[0], 2 * w)


def test_errors_reach_the_caller_from_both_passes_and_the_function_still_works(wrap):
    f = wrap(lambda x, y: (x * y).failing_backward())
    for _ in range(CALLS):
        with pytest.raises(RuntimeError, match=r"\[2\].*\[3\]"):
            f(leaf(2), leaf(3))
        with pytest.raises(RuntimeError, match="thrown in backward"):
            f(leaf(2), leaf(2)).sum().backward()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.ones(2, device="meta"), "on the CPU"),
        (lambda: torch.ones(2).half(), "got Half"),
        (lambda: torch.ones(2).to_sparse(), "plain strided"),
        (lambda: torch.ones([1] * 9), "at most 8 dimensions"),
    ],
)
def test_a_tensor_that_finegrad_cannot_hold_is_refused(make, cause):
    with pytest.raises(RuntimeError, match=f"tensor argument 1 .*{cause}"):
        Wrapped(lambda x, y: x + y)(torch.ones(2), make())


def test_a_tangent_is_refused_rather_than_dropped():
    with torch.autograd.forward_ad.dual_level():
        x = torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2))
        with pytest.raises(RuntimeError, match="forward-mode"):
            Wrapped(lambda x: x + x)(x)


def test_a_gradient_that_could_not_reach_libtorch_is_an_error():
    with pytest.raises(RuntimeError, match="return the loss"):
        Wrapped(lambda x: x.sum().backward())(leaf(2))
    with pytest.raises(RuntimeError, match="kept tensor argument 0"):
        Wrapped(lambda x: x[0].keep() + x)(leaf(2))
    Wrapped(lambda x: x.tanh().keep())(leaf(2))
    with pytest.raises(RuntimeError, match="one from outside"):
        Wrapped(lambda x: x.kept() * x)(leaf(2))


def test_a_result_that_the_function_keeps_is_a_copy():
    first = Wrapped(lambda x: x.clone().keep())(torch.ones(2))
    second = Wrapped(lambda x: x.kept().add_(x))(torch.ones(2))
    assert (first.tolist(), second.tolist()) == ([1, 1], [2, 2])


def test_it_works_under_checkpointing_and_saved_tensor_hooks(wrap):
    def scenario(f):
        x, w = leaf(3, 3), leaf(3, 3)
        outputs = [checkpoint(lambda: f(x.sin(), w).sin(), use_reentrant=False)]
        with torch.autograd.graph.save_on_cpu():
            outputs.append(f(x.cos(), w))
        return gradients(outputs, (x, w))

    agree(wrap, recurrence, scenario)


@pytest.mark.parametrize("runs_backward", [False, True])
def test_an_argument_lives_only_until_backward_or_the_results_death(wrap, runs_backward):
    f = wrap(lambda x, w: (x * w).tanh())
    for _ in range(CALLS):
        x, w = torch.ones(3), leaf(3)
        storage, parameter = StorageWeakRef(x.untyped_storage()), weakref.ref(w)
        y = f(x, w)
        del x, w
        if runs_backward:
            y.sum().backward()
            assert storage.expired()
        del y
        gc.collect()
        assert storage.expired()
        assert parameter() is None


def test_results_outlive_their_function(wrap):
    f, x = wrap(lambda x: x * x), leaf(3)
    results = [f(x) for _ in range(CALLS)]
    ops.drop(f.handle)
    assert_close(torch.autograd.grad(sum(results).sum(), x)[0], 2 * CALLS * x)


def test_any_threads_may_call_run_backward_and_drop_results(wrap):
    f, g, w = wrap(recurrence), wrap(lambda x: x * x), leaf(3, 3)
    inputs = [leaf(3, 3) for _ in range(300)]

    def forward(x):
        return g(f(g(x), w)).sum()

    def backward(total):
        return torch.autograd.grad(total, w, retain_graph=True)[0]

    with ThreadPoolExecutor(4) as pool:
        totals = pool.map(forward, inputs)
        twice = [pool.submit(backward, total) for total in totals for _ in range(2)]
    expected = [backward(recurrence(x * x, w).square().sum()) for x in inputs for _ in range(2)]
    assert_close([future.result() for future in twice], expected)
