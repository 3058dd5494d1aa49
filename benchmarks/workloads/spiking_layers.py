"""Two layers of leaky spiking neurons stepped through time, with a surrogate-gradient Function."""

import torch
from torch import nn

from .workload import Workload

THRESHOLD = 0.7


class Fire(torch.autograd.Function):
    @staticmethod
    def forward(ctx, excess):
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx, grad):
        (excess,) = ctx.saved_tensors
        passed = grad / (1 + 4 * excess.abs()) ** 2
        passed[excess < -1] = 0
        return passed


class Neurons(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.synapses = nn.Linear(n_in, n_out, bias=False)
        # Weights in 64ths and a leak of 1/2 make every product exact: no rounding decides a spike.
        self.synapses.weight.data = torch.randint(-14, 19, (n_out, n_in)) / 64
        self.leak = nn.Parameter(torch.full((n_out,), 0.5))
        self.voltage = None

    def forward(self, spikes):
        current = self.synapses(spikes)
        if self.voltage is None:
            self.voltage = torch.zeros_like(current)
        self.voltage = self.leak * self.voltage + current
        fired = Fire.apply(self.voltage - THRESHOLD)
        self.voltage = self.voltage * (1 - fired.detach())
        return fired


def build(scale: int = 1) -> Workload:
    batch, steps, channels = 8, 300 * scale, 20
    torch.manual_seed(0)
    net = nn.Sequential(Neurons(channels, 32), Neurons(32, 10))

    def loops(events):
        for layer in net:
            layer.voltage = None
        record = []
        for t in range(events.size(1)):
            record.append(net(events[:, t, :]))
        return torch.stack(record, dim=1).mean(dim=1)

    def inputs(seed):
        g = torch.Generator().manual_seed(seed)
        return ((torch.rand(batch, steps, channels, generator=g) < 0.3).float(),)

    return Workload(loops, inputs, list(net.parameters()))
