"""State that a body reads through networks and custom backward passes."""

import enum
from fractions import Fraction

import torch
from accounts import replays
from changes import setter, through
from test_traps import CALLS, call, leaf, wave
from torch import nn


@replays
def test_changed_structure_of_a_network(jit, see):
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    changes = [lambda: net.append(nn.Sigmoid()), lambda: net.__setitem__(1, nn.Softplus())]
    changes += [setter(net[0], "bias", None), lambda: net[0].requires_grad_(False)]
    through(changes, jit(lambda x: net(x)), see)


@replays
def test_running_statistics(jit, see):
    norm = nn.BatchNorm1d(4).eval()
    changes = [lambda: norm.running_mean.add_(1), norm.train, norm.eval]
    through(changes, jit(lambda x: norm(x)), see, shape=(6, 4))


@replays
def test_parameter_lists(jit, see):
    gains = nn.ParameterList([torch.randn(4), 2.0])
    changes = [lambda: gains.__setitem__(1, 3.0), lambda: gains.append(torch.randn(4))]
    through(changes, jit(lambda x: sum(x * gain for gain in gains)), see)


@replays
def test_hooks_of_all_modules(jit, see):
    net = nn.Linear(4, 4)
    f = jit(lambda x: net(x))
    through([], f, see)
    box = [2.0]
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: out * box[0]):
        through([lambda: box.insert(0, 3.0)], f, see)
    see(call(f, leaf()))


@replays
def test_parametrised_weight(jit, see):
    class Scaled(nn.Module):
        gain = 2.0

        def forward(self, weight):
            return weight * self.gain

    net = nn.Linear(4, 4)
    changes = [lambda: nn.utils.parametrize.register_parametrization(net, "weight", Scaled())]
    through([*changes, setter(Scaled, "gain", 3.0)], jit(lambda x: net(x)), see)


@replays
def test_decorated_helpers(jit, see):
    box = [1.0]

    @torch.no_grad()
    def frozen(x):
        return x * box[0]

    through([lambda: box.insert(0, 2.0)], jit(lambda x: x * frozen(x)), see)


@replays
def test_captured_distribution(jit, see):
    prior = torch.distributions.Normal(torch.zeros(4), torch.ones(4))
    changes = [lambda: prior.scale.mul_(2), setter(prior, "loc", torch.ones(4))]
    through(changes, jit(lambda x: prior.log_prob(x)), see)


@replays
def test_backward_reads_a_container(jit, see):
    strengths = [1.0]

    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -strengths[0] * grad

    f = jit(lambda x: Reverse.apply(x * x))
    for strength in [1.0] * 2 * CALLS + [0.5, 0.25]:
        x = leaf()
        out = f(x).sum()
        strengths[0] = strength
        see(torch.autograd.grad(out, x))


@replays
def test_backward_reads_more_of_a_constant_than_forward(jit, see):
    class Gain(enum.Enum):
        LOW = 1.0
        HIGH = 2.0

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain):
            ctx.gain = gain
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            gain = ctx.gain
            return grad * float(gain.value if isinstance(gain, Gain) else gain), None

    f = jit(lambda x, gain: Scale.apply(x * x, gain))
    for gain in [Gain.LOW] * CALLS + [Gain.HIGH] + [Fraction(1, 2)] * CALLS + [Fraction(1, 3)]:
        see(call(f, leaf(), gain))


@replays
def test_backward_reads_a_tensor(jit, see):
    box = [torch.ones(4)]

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * box[0]

    f = jit(lambda x: Scale.apply(x * x))
    through([lambda: None, lambda: box[0].add_(1), lambda: box.insert(0, torch.zeros(4))], f, see)


@replays
def test_weight_norm(jit, see):
    net = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    scale = net.parametrizations.weight.original0
    through([lambda: scale.data.mul_(2)], jit(lambda x: wave(net(x))), see)
