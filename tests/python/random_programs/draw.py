"""The source of a program's arguments, with fresh values and indices for each call."""

import torch

# The call on which flags differ, so that a plan's checks fail partway through a replay.
ODD_CALL = 6


class Draw:
    def __init__(self, call, noise=0.0, noise_seed=0, device="cpu"):
        """`noise` is the relative size of a random change to the real values."""
        self.call = call
        self.noise = noise
        self.device = device
        self.generator = torch.Generator().manual_seed(call)
        self.noise_generator = torch.Generator().manual_seed(1000 + noise_seed)
        self.leaves = []
        self.memory = []
        """Every tensor drawn. The arguments are these, or views of them."""

    def keep(self, tensor):
        self.memory.append(tensor.to(self.device))
        return self.memory[-1]

    def reals(self, shape, dtype, grad=False, leaf=True, ties=False):
        """Uniform in [-1, 1]; with `ties`, multiples of 1/2."""
        x = torch.empty(shape, dtype=torch.float64).uniform_(-1, 1, generator=self.generator)
        x = x.to(dtype)
        if ties:
            x = torch.round(2 * x) / 2
        elif self.noise:
            change = torch.empty_like(x).uniform_(-1, 1, generator=self.noise_generator)
            x += x * change * self.noise
        x = x.to(self.device)
        if grad:
            self.leaves.append(x.requires_grad_())
        return self.keep(x if leaf else x.clone())

    def integers(self, shape, low, high):
        return self.keep(torch.randint(low, high, shape, generator=self.generator))

    def mask(self, length, count):
        return self.keep(torch.randperm(length, generator=self.generator) < count)

    def flags(self, length):
        return self.keep(torch.arange(length) % (3 if self.call == ODD_CALL else 2) == 0)
