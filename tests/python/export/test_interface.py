"""What an exported module takes, gives, checks and shares, and what `export` refuses."""

import collections
import copy
import dataclasses
import functools
import pickle
import random

import pytest
import torch
from torch import nn

import finegrad

from .agreement import export_and_compare, observe, randn
from .programs import Spike, indices, lookups

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Settings:
    gain: torch.Tensor
    steps: int


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3, dtype=torch.float64)
        self.norm = nn.BatchNorm1d(3, dtype=torch.float64)

    def forward(self, xs):
        return self.norm(torch.stack([self.linear(x).tanh() for x in xs]))


def squares(x):
    return torch.stack([v * v for v in x])


def nested(pair, named, settings, scale, mode):
    total = sum(named["rows"][i] * pair.left for i in range(settings.steps)) * settings.gain
    return {"total": total * scale, "pair": Pair(pair.right, total[0]), "rest": [None, 3]}


def nested_args(seed, steps=2, scale=0.5, rows=2):
    named = {"rows": [randn(3, seed=seed + i) for i in range(rows)], "unused": None}
    pair = Pair(randn(3, seed=seed + 5), randn(2, seed=seed + 6))
    return pair, named, Settings(randn(3, seed=seed + 7, grad=False), steps), scale, "mode"


def test_arguments_and_results_keep_their_structure():
    module = export_and_compare(nested, nested_args)
    names = ["pair", "named", "settings", "scale", "mode"]
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        got = each(**dict(zip(names, nested_args(3))))
        torch.testing.assert_close(got, nested(*nested_args(3)))
        assert type(got["pair"]) is Pair


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 1}, "`settings.steps` to be 2"),
        ({"scale": 2.0}, "`scale` to be 0.5"),
        ({"rows": 3}, r"`named\['rows'\]` to have length 2"),
    ],
)
def test_another_number_or_length_raises(change, message):
    module = pickle.loads(pickle.dumps(finegrad.export(nested, *nested_args(0))))
    with pytest.raises(AssertionError, match=message):
        module(*nested_args(1, **change))


@pytest.mark.parametrize("other", [randn(5), randn(4, 1), randn(4).float()])
def test_another_shape_or_dtype_raises(other):
    with pytest.raises(RuntimeError, match="mismatch"):
        finegrad.export(squares, randn(4))(other)


@pytest.mark.parametrize("word", [10, -11])
def test_an_index_out_of_range_raises_with_its_line(word):
    module = finegrad.export(lookups, randn(10, 4), indices(0, 10, 25))
    with pytest.raises(RuntimeError, match=r"out of range .* size 10 at programs\.py:\d+"):
        module(randn(10, 4), torch.full((25,), word))


def test_a_branch_that_goes_the_other_way_raises_before_any_write():
    def step(x):
        x += 1
        return x * 2 if x.sum() > 0 else x * 3

    module = finegrad.export(step, torch.ones(3))
    assert module(torch.zeros(3)).tolist() == [2, 2, 2]
    x = torch.full((3,), -5.0)
    with pytest.raises(RuntimeError, match="differs from the one exported with"):
        module(x)
    assert x.tolist() == [-5, -5, -5]


def test_arguments_may_have_any_strides():
    def rows(m):
        return torch.stack([r.flip(0) * 2 for r in m])

    module = finegrad.export(rows, randn(4, 5).T)
    for m in (randn(5, 4), randn(5, 8)[:, ::2], randn(4).expand(5, 4)):
        torch.testing.assert_close(module(m), rows(m))
        assert module(m).is_contiguous()


def test_one_example_given_twice_stands_for_two_arguments():
    x = randn(3)
    module = finegrad.export(lambda a, b: a - 2 * b, x, x)
    torch.testing.assert_close(module(x, x + 1), -x - 2)


def test_writes_to_arguments_happen_in_the_module_and_not_in_export():
    def add_to(total, x):
        for i in range(3):
            total[i] += x[i] * x[i - 1]

    total, x = torch.zeros(3), torch.tensor([1.0, 2.0, 3.0])
    module = finegrad.export(add_to, total, x)
    assert total.tolist() == [0, 0, 0]
    assert module(total, x) is None
    assert total.tolist() == [3, 2, 6]
    with pytest.raises(AssertionError, match="`total` and `x` to share no storage"):
        module(x, x)


def test_a_result_shares_no_memory_that_the_function_would_not():
    x = torch.ones(3)
    module = finegrad.export(lambda x: (x.clone(), x.clone(), torch.tensor([1.0, 5.0, 2.0])), x)
    for result in module(x):
        result += 1
    assert [y.tolist() for y in (x, *module(x))] == [[1, 1, 1]] * 3 + [[1, 5, 2]]


@pytest.mark.parametrize("wrap", [lambda m: m, finegrad.jit, lambda m: m.forward])
def test_a_module_shares_its_parameters_and_buffers_by_name(wrap):
    cell = Cell()
    twin = copy.deepcopy(cell)
    state = torch.get_rng_state()
    module = finegrad.export(wrap(cell), randn(5, 3))
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(cell.state_dict(), twin.state_dict())
    assert module.linear.weight is cell.linear.weight
    got = observe(module, [randn(5, 3, seed=1)], cell.parameters())
    torch.testing.assert_close(got, observe(twin, [randn(5, 3, seed=1)], twin.parameters()))
    torch.testing.assert_close(dict(module.state_dict()), dict(twin.state_dict()))


def test_a_tensor_from_a_closure_gets_its_gradient_and_its_later_values():
    weight = randn(4, seed=9)
    module = export_and_compare(
        lambda x: squares(x) * weight, lambda s: [randn(4, seed=s)], [weight]
    )
    with torch.no_grad():
        weight.zero_()
    assert module(randn(4)).tolist() == [0] * 4
    assert module.to("meta")(torch.empty(4, dtype=torch.float64, device="meta")).is_meta


def test_a_dag_net_is_exported_level_by_level():
    net = finegrad.DagNet(3, 2, [(0, 5), (1, 5), (5, 3), (2, 4), (5, 4)]).double()
    export_and_compare(net, lambda seed: [randn(6, 3, seed=seed)], list(net.parameters()))


@pytest.mark.parametrize("function", [squares, lambda x: Spike.apply(x) * x.detach()])
def test_an_example_without_a_gradient_gives_a_differentiable_module(function):
    with torch.no_grad():
        module = finegrad.export(function, randn(4, grad=False))
    torch.testing.assert_close(observe(module, [randn(4)]), observe(function, [randn(4)]))


def test_a_gradient_that_was_not_exported_raises():
    module = finegrad.export(lambda x, y: Spike.apply(x * y), randn(4), randn(4, grad=False))
    with pytest.raises(AssertionError, match="`y` to have requires_grad=False"):
        module(randn(4), randn(4))


@pytest.mark.parametrize(
    "function",
    [lambda x: x.max(0), lambda x: x[:0] * 2, lambda x: x, lambda x: (x[1:].T, x.shape)],
)
def test_unusual_results_keep_their_form_and_need_no_backward_graph(function):
    module = export_and_compare(function, lambda seed: [randn(3, 4, seed=seed)])
    x = randn(3, 4)
    torch.testing.assert_close(pickle.loads(pickle.dumps(module))(x), function(x))
    assert list(module.children()) == []


def test_a_loaded_module_without_arguments_draws_and_reads_anew():
    scale = torch.ones(4)
    module = pickle.loads(pickle.dumps(finegrad.export(lambda: torch.rand(4) * (scale + 1))))
    assert not torch.equal(module(), module())
    module.scale.fill_(-1)
    assert module().tolist() == [0] * 4


def test_a_submodule_may_have_the_name_of_an_op():
    class Upsampler(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv_transpose2d = nn.ConvTranspose2d(2, 1, 3, dtype=torch.float64)

        def forward(self, images):
            return torch.stack([self.conv_transpose2d(image) for image in images])

    model = Upsampler()
    module = export_and_compare(model, lambda s: [randn(3, 2, 4, 4, seed=s)], [*model.parameters()])
    assert module.state_dict().keys() == model.state_dict().keys()


def test_half_precision_goes_through_pytorchs_ops():
    def rows(m):
        return torch.stack([r * 3 + 1 for r in m])

    m = torch.randn(3, 4).bfloat16()
    torch.testing.assert_close(finegrad.export(rows, m)(m + 1), rows(m + 1))


@pytest.mark.parametrize("is_view", [False, True])
def test_export_leaves_no_history_on_a_tensor_that_the_function_adds_to(is_view):
    total = torch.zeros(3)[1:] if is_view else torch.zeros(2)
    module = finegrad.export(lambda x: total.add_(x) * 2, torch.ones(2))
    assert (total.tolist(), total.requires_grad) == ([0, 0], False)
    assert [module(torch.ones(2)).tolist() for _ in range(2)] == [[2, 2], [4, 4]]


class Stateful:
    def __init__(self, dtype=torch.float64):
        self.h = torch.zeros(4, dtype=dtype)

    def add(self, x):
        self.h = self.h + x.detach().to(self.h.dtype)
        return self.h

    def delay(self, x):
        earlier, self.h = self.h, x.detach() * 2
        return earlier


class Logged(Spike):
    @staticmethod
    def backward(ctx, grad):
        return grad * random.random()


def store_in(out, x):
    out["y"] = x * 2


calls = []
whole = torch.zeros(4, dtype=torch.float64)
part = whole[:2]


@pytest.mark.parametrize(
    ("function", "args", "reason"),
    [
        (lambda x: x * random.random(), (), "random"),
        (lambda x: calls.append(x) or x, (), "calls"),
        (Stateful().add, (), r"keeps a tensor in `\w+\.h`"),
        (Stateful().delay, (), r"keeps a tensor in `\w+\.h`"),
        (Stateful(torch.float16).add, (), r"keeps a tensor in `self\.h"),
        (lambda x: whole.add_(x.detach()).sum() + part, (), "overlap"),
        (Logged.apply, (), "random"),
        (store_in, ({"y": None},), "stores a tensor in `out`"),
        (lambda layer, x: layer(x), (nn.Tanh(),), "holds a `Tanh`.*functools.partial"),
        (functools.partial(torch.bernoulli, p=0.5, generator=torch.Generator()), (), "generator"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_the_reason(function, args, reason):
    with pytest.raises(RuntimeError, match=f"export: cannot export `.*`, because .*{reason}"):
        finegrad.export(function, *args, randn(4))


def test_an_error_in_the_function_comes_through():
    with pytest.raises(IndexError, match="index 7"):
        finegrad.export(lambda x: x[7], torch.ones(3))


def test_only_a_callable_is_exported():
    with pytest.raises(TypeError, match="expected a function"):
        finegrad.export(torch.ones(3))


def test_a_source_line_cannot_become_code(tmp_path):
    path = tmp_path / "odd\nraise SystemExit #.py"
    path.write_text("def f(x):\n    return x * 2  # COUNTER: 1 \\\x0c\n")
    names = {}
    exec(compile(path.read_text(), str(path), "exec"), names)
    module = finegrad.export(names["f"], torch.ones(2))
    assert module(torch.ones(2)).tolist() == [2, 2]
    assert "return x * 2" in module.code
