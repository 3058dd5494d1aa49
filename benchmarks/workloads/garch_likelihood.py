"""The likelihood of daily returns under a volatility model in which losses weigh more."""

import math

import torch

from .workload import Workload


def build(scale: int = 1) -> Workload:
    days = 1000 * scale

    def loops(returns, raw):
        drift = raw[0]
        floor, news, fear, memory = torch.sigmoid(raw[1:])
        variance = returns.var()
        surprise = 0.0
        for today in returns:
            shock = today - drift
            surprise += 0.5 * (math.log(2 * math.pi) + torch.log(variance) + shock**2 / variance)
            variance = floor + (news + fear * (shock < 0).float()) * shock**2 + memory * variance
        return surprise / len(returns)

    def inputs(seed):
        g = torch.Generator().manual_seed(seed)
        returns = torch.randn(days, generator=g) * 1.5
        raw = torch.tensor([0.2, -2.5, -3.0, -3.0, 0.8]) + 0.1 * torch.randn(5, generator=g)
        return returns, raw.requires_grad_()

    return Workload(loops, inputs)
