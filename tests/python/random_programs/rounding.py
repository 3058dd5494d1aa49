"""Tells a difference that a program makes of single roundings from one that needs a fault.

Small changes to the inputs miss some of these: a saturated `tanh` hides them, and then gives a
derivative that is all rounding. So PyTorch runs again with the result of each op moved a little.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

PRODUCTS = {"addmm", "bmm", "dot", "mm", "mv"}
ROUNDED = PRODUCTS | {"add", "cos", "div", "exp", "log", "mean", "mul", "sin", "sub", "sum"}
SATURATING = {"sigmoid", "tanh"}


class OtherRoundings(TorchDispatchMode):
    """Seeds 0 and 1 move all results one way, as the bias of an approximation does."""

    def __init__(self, seed):
        super().__init__()
        self.bias = {0: 1, 1: -1}.get(seed)
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        name = op.overloadpacket.__name__.removesuffix("_")
        if name in ROUNDED | SATURATING and result.is_floating_point():
            # Short numbers are exact in any order, and their ties must stay.
            moves = (result != result.bfloat16()) | ((result.abs() == 1) & (name in SATURATING))
            # A long sum of like terms drifts further.
            roundings = 1 + args[-1].numel() / 64 if name in PRODUCTS and result.numel() < 9 else 1
            change = self.bias or 2 * torch.rand(result.shape, generator=self.generator) - 1
            result += result * moves * change * roundings * torch.finfo(result.dtype).eps
        return result
