"""The modules, distributions and older spellings that loops are written with need no fallback."""

import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import nn

import finegrad

from .harness import CALLS_TO_REPLAY, assert_same, check_eagerly, gradients


def assert_native(function, parameters=()):
    decorated = finegrad.jit(function)
    for _ in range(CALLS_TO_REPLAY + 1):
        x = torch.randn(3, 2, 4, dtype=torch.float64, requires_grad=True)
        got, want = decorated(x), function(x)
        assert_same(got, want)
        assert_same(gradients(got, [x, *parameters]), gradients(want, [x, *parameters]))
        assert finegrad.explain(decorated).fallbacks == {}


MODULES = {
    "rnn": lambda: nn.RNN(4, 3, nonlinearity="relu", bias=False),
    "gru": lambda: nn.GRU(4, 3, num_layers=2, batch_first=True),
    "lstm": lambda: nn.LSTM(4, 3, num_layers=2, bidirectional=True),
    "conv": lambda: nn.Conv1d(2, 5, 3, padding=1, padding_mode="circular"),
    "pool": lambda: nn.Sequential(nn.MaxPool2d(2, 1), nn.AdaptiveAvgPool2d(2)),
    "norms": lambda: nn.Sequential(nn.GroupNorm(1, 2), nn.BatchNorm1d(2)).eval(),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module(name):
    module = MODULES[name]().double()
    assert_native(lambda x: module(x), list(module.parameters()))


DENSITIES = {
    "student": lambda x: D.StudentT(x.exp() + 2).log_prob(x),
    "poisson": lambda x: D.Poisson(x.exp()).log_prob(torch.full_like(x, 3)),
    "beta": lambda x: D.Beta(x.exp(), 2.0).log_prob(x.sigmoid()),
    "joint": lambda x: D.MultivariateNormal(x[0, 0], x[1].T @ x[1] + torch.eye(4)).log_prob(x),
    "gaussian loss": lambda x: F.gaussian_nll_loss(x[0], x[1], x[2].exp()),
}


@pytest.mark.parametrize("name", DENSITIES)
def test_a_density(name):
    assert_native(DENSITIES[name])


@pytest.mark.parametrize(
    "source",
    [
        "torch.Tensor(2, 3).fill_(1) * s",
        "torch.LongTensor(4).zero_(), torch.DoubleTensor(0), torch.FloatTensor((2, 3))",
        "x.new(3).zero_(), n.new(2, 2).fill_(3), x.new(x.size()).copy_(y)",
    ],
)
def test_a_legacy_constructor(source):
    assert check_eagerly(source) == {}


@pytest.mark.parametrize("source", ["x.new((2, 3))", "(x - 3).lgamma()", "torch.bucketize(x, v)"])
def test_a_form_that_the_native_op_refuses_is_pytorchs(source):
    assert sum(check_eagerly(source).values()) == 1


def test_softmax_without_a_dimension_warns_at_the_users_line():
    with pytest.warns(UserWarning, match="Implicit dimension choice for softmax") as caught:
        finegrad.jit(lambda x: F.softmax(x))(torch.ones(3))
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_a_warning_that_becomes_an_error_raises_in_place_of_a_replay():
    f = finegrad.jit(lambda x: [F.log_softmax(row) for row in x])
    for _ in range(CALLS_TO_REPLAY):
        with pytest.warns(UserWarning, match="log_softmax") as caught:
            f(torch.ones(2, 3))
        assert len(caught) == 2
    assert finegrad.explain(f).mode == "replay"
    with pytest.raises(UserWarning, match="log_softmax"):
        f(torch.ones(2, 3))


def test_lgamma_has_accurate_derivatives_of_higher_orders():
    def derivatives(x):
        found = [x.lgamma()]
        for _ in range(4):
            found += torch.autograd.grad(found[-1].sum(), x, create_graph=True)
        return found[1:]

    x = torch.logspace(-3, 6, 40, dtype=torch.float64, requires_grad=True)
    for order, got in enumerate(finegrad.jit(derivatives)(x)):
        want = torch.special.zeta(order + 1, x.detach()) * [0, 1, -2, 6][order]
        torch.testing.assert_close(got, want if order else x.digamma(), rtol=1e-12, atol=0)


def test_a_store_on_a_module_goes_where_pytorch_puts_it():
    class Logging:
        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            super().__setattr__("last", name)

    class Mixed(nn.Identity, Logging):
        pass

    def f(x):
        layer, mixed = nn.Linear(3, 3), Mixed()
        layer.register_buffer("count", x.detach())
        layer(mixed(x))
        layer.state, layer.count, layer.bias, mixed.state = x * 2, x * 3, None, x * 4
        layer.extra = nn.Buffer(x * 5)
        with pytest.raises(TypeError):
            layer.weight = x * 2
        names = [name for name in ("state", "count", "bias", "extra") if name in vars(layer)]
        return names, layer.state, list(layer.buffers()), mixed.last

    x = torch.randn(3)
    assert_same(finegrad.jit(f, replay=False)(x), f(x))


def test_a_module_call_follows_changes_made_between_calls():
    def f(x):
        layer = nn.Identity()
        seen = [layer(x), layer(x)]
        handle = layer.register_forward_hook(lambda module, inputs, output: output + 1)
        seen.append(layer(x))
        handle.remove()
        with nn.modules.module.register_module_forward_pre_hook(lambda module, args: args[0] * 3):
            seen.append(layer(x))
        layer.forward = torch.neg
        return [*seen, layer(x)]

    x = torch.randn(3)
    assert_same(finegrad.jit(f, replay=False)(x), f(x))
