"""What is known while a program is being written: its variables, open loops, inputs and lines."""

import math
import random
from contextlib import contextmanager
from dataclasses import dataclass

FLOAT32, FLOAT64, INT64 = "torch.float32", "torch.float64", "torch.int64"
MAX_RANK = 3


@dataclass(eq=False)
class Memory:
    """Variables that may alias each other share one of these."""

    writable: bool
    exact: bool = False
    """Holds only drawn values, so a tie or a comparison comes out the same in every engine."""
    expanded: bool = False


@dataclass(eq=False)
class Variable:
    name: str
    shape: tuple
    dtype: str
    memory: Memory
    contiguous: bool = False
    bounds: tuple | None = None
    """The range of an index tensor's values."""
    read: bool = False


@dataclass(frozen=True)
class Loop:
    """`name` takes values in range(count): if triangular, only up to that of the loop outside."""

    name: str
    count: int
    is_triangular: bool = False


class Scope:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.floats = self.pick({(FLOAT64,): 5, (FLOAT32,): 3, (FLOAT32, FLOAT64): 2})
        self.share_with_grad = self.pick({0.3: 1, 0.7: 4, 1.0: 2})
        self.budget, self.sizes = self.choose_sizes()
        self.variables, self.loops = [], []
        self.arguments, self.input_lines, self.lines = [], [], []
        self.depth = 0
        self.grad_enabled = True
        self.names = 0

    def choose_sizes(self):
        """The most elements that one line may touch over all iterations, and sizes to favour."""
        between = self.random.randint
        budget, extra = self.pick(
            {
                (2_000, ()): 8,
                (20_000, (between(7, 18),)): 6,
                (60_000, (between(7, 18), self.pick([16, 31, 32, 33, 64, 67]))): 4,
                (400_000, (between(330, 420), between(1_500, 5_000), between(110_000, 140_000))): 1,
            }
        )
        return budget, [between(1, 3), between(2, 4), between(3, 6), *extra, *extra]

    @property
    def large(self):
        return self.budget > 100_000

    @property
    def iterations(self):
        return math.prod(loop.count for loop in self.loops)

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, options):
        """One of a sequence, or a key of a dict that gives each its weight."""
        weights = list(options.values()) if isinstance(options, dict) else None
        return self.random.choices(list(options), weights)[0]

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def fits(self, shape):
        return len(shape) <= MAX_RANK + 1 and math.prod(shape) * self.iterations <= self.budget

    def size(self, beside=()):
        """A size that can join the shape `beside` within the budget."""
        sizes = [size for size in self.sizes if self.fits((math.prod(beside), size))] or [1]
        return max(sizes) if self.large and self.chance(0.6) else self.pick(sizes)

    def shape(self, beside=(), least_rank=0):
        shape = []
        for _ in range(max(least_rank, self.pick({0: 3, 1: 5, 2: 3, MAX_RANK: 1}))):
            shape.insert(self.random.randint(0, len(shape)), self.size((*beside, *shape)))
        return tuple(shape)

    def dtype(self):
        return self.pick(self.floats)

    def recent(self, variables):
        """One of them, with later and unread ones the likelier."""
        return self.pick({v: (i + 2) * (1 if v.read else 4) for i, v in enumerate(variables)})

    def emit(self, line):
        self.lines.append("    " * self.depth + line)

    def declare(self, text, shape, dtype, memory, contiguous=False):
        variable = Variable(self.name("v"), shape, dtype, memory, contiguous)
        self.emit(f"{variable.name} = {text}")
        self.variables.append(variable)
        return variable

    def add_argument(self, prefix, text):
        name = self.name(prefix)
        self.input_lines.append(f"{name} = {text}")
        self.arguments.append(name)
        return name

    @contextmanager
    def block(self, header, loop=None, always_runs=True):
        loops, variables = self.loops, list(self.variables)
        self.emit(header)
        self.depth += 1
        self.loops = [*loops, loop] if loop else loops
        yield
        self.depth -= 1
        self.loops = loops
        if not always_runs:
            self.variables = [
                v for v in self.variables if v in variables or v.name in self.arguments
            ]
