"""Wraps a Python function of tensors as a C++ function of finegrad's, by listing its ops."""

import inspect
import itertools

from . import ops


class Value:
    """Each method call adds a line to a program of tests/libtorch/program.cpp."""

    def __init__(self, number, add):
        self.number, self.add_line = number, add

    def __str__(self):
        return str(self.number)

    def __getattr__(self, op):
        return lambda *operands: self.add_line(op, self, *operands)

    def __add__(self, other):
        return self.add(other)

    def __mul__(self, other):
        return self.mul(other)

    def __getitem__(self, index):
        return self.index(index) if isinstance(index, Value) else self.select(0, index)


class Wrapped:
    """Returns a tuple if the body does. Only what the body records on its arguments runs."""

    def __init__(self, body, replays=False):
        lines, numbers = [], itertools.count()

        def add(*words):
            lines.append(" ".join(map(str, words)))
            return Value(next(numbers), add)

        results = body(*[Value(next(numbers), add) for _ in inspect.signature(body).parameters])
        self.is_one = not isinstance(results, tuple)
        add("return", *([results] if self.is_one else results))
        self.handle = ops.wrap("\n".join(lines), replays)

    def __call__(self, *arguments):
        results = ops.call(self.handle, arguments)
        return results[0] if self.is_one else tuple(results)

    @property
    def reason(self):
        return ops.reason(self.handle)
