"""Checks `jit` against PyTorch's own OpInfo database: values, gradients and errors.

python -m tests.python.ops.opinfo [--native] [--samples N] [NAME ...]
"""

import argparse
import collections
import functools
import itertools
import random
import sys
import warnings
from dataclasses import dataclass, field

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import finegrad
from finegrad import _native

from .harness import CALLS_TO_REPLAY, differentiable

DTYPES = (torch.float32, torch.float64, torch.int64)
# In units of the dtype's epsilon: of each element, and of the largest element of its tensor.
OWN_ERROR, SHARED_ERROR = 100, 100
# Where PyTorch's own gradient is further than that from the exact one, by op and dtype.
PYTORCH_ERRORS = {
    # Its backward multiplies by a float32 sixth.
    ("nn.functional.hardsigmoid", torch.float64): 2e-8,
    # Over one element the scale's gradient is zero, and PyTorch leaves the rounding of 300 * x.
    ("nn.functional.layer_norm", torch.float32): 1e-4,
}


@dataclass
class Tally:
    counts: collections.Counter = field(default_factory=collections.Counter)
    failures: list = field(default_factory=list)


def has_native_op(op):
    name = op.name.replace("nn.functional.", "F.")
    return not native_names().isdisjoint([name, f"torch.{name}", f"Tensor.{name}"])


@functools.cache
def native_names():
    return {name for names, _ in _native.op_rows() for name in names}


def copy_of(sample):
    """Fresh leaves with the same strides, which share memory where the sample's tensors do."""
    storages = {}

    @functools.cache
    def copy(tensor):
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        storage = tensor.untyped_storage()
        if storage._cdata not in storages:
            storages[storage._cdata] = storage.clone()
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        fresh = tensor.detach().new_empty(0).set_(storages[storage._cdata], *geometry)
        return fresh.requires_grad_(tensor.requires_grad)

    return tree_map(
        lambda leaf: copy(leaf) if isinstance(leaf, torch.Tensor) else leaf,
        ((sample.input, *sample.args), sample.kwargs),
        is_leaf=lambda node: isinstance(node, torch.Size),
    )


def gradients(result, arguments):
    outputs = [t for t in differentiable(result) if t.layout == torch.strided]
    inputs = differentiable(arguments)
    if not outputs or not inputs:
        return []
    generator = torch.Generator().manual_seed(0)
    seeds = [0.5 + torch.rand(t.shape, dtype=t.dtype, generator=generator) for t in outputs]
    return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return error


def observe(function, sample):
    """The result or the exception, the arguments afterwards, and the gradients."""
    arguments = copy_of(sample)
    torch.manual_seed(0)
    result = attempt(function, *arguments)
    if isinstance(result, Exception):
        return {"result": result}
    return {
        "result": result,
        "arguments": [t for t in tree_leaves(arguments) if isinstance(t, torch.Tensor)],
        "gradients": attempt(gradients, result, arguments),
    }


def assert_close(got, want, op):
    if want.dim() > 64:  # more than PyTorch can compare
        got, want = got.flatten(), want.flatten()
    tolerance = {}
    if want.layout == torch.strided and (want.is_floating_point() or want.is_complex()):
        epsilon = torch.finfo(want.dtype).eps
        sizes = want.detach().abs().nan_to_num(0, 0)
        largest = max(sizes.max().item() if sizes.numel() else 0, 1)
        shared = SHARED_ERROR * epsilon * largest + PYTORCH_ERRORS.get((op.name, want.dtype), 0)
        tolerance = {"rtol": OWN_ERROR * epsilon, "atol": shared}
    torch.testing.assert_close(got, want, equal_nan=True, **tolerance)


def compare(got, want, op):
    assert type(got) is type(want), f"{got!r:.300} instead of {want!r:.300}"
    if isinstance(want, (list, tuple)):
        assert len(got) == len(want), "the lengths differ"
        for pair in zip(got, want):
            compare(*pair, op)
    elif isinstance(want, torch.Tensor):
        assert got.requires_grad == want.requires_grad, "requires_grad differs"
        assert (got.shape, got.dtype) == (want.shape, want.dtype), "the shape or dtype differs"
        if not op.has_nondeterministic_output:
            assert_close(got, want, op)
    elif not isinstance(want, Exception):
        assert got == want or (got != got and want != want), f"{got} instead of {want}"


def check_sample(op, sample, tally):
    target = op.op

    def function(args, kwargs):
        return target(*args, **kwargs)

    want = observe(function, sample)
    if isinstance(want.get("gradients"), Exception):
        del want["gradients"]  # PyTorch has no gradient to compare with
    decorated = finegrad.jit(function)
    for call in range(CALLS_TO_REPLAY):
        got = observe(decorated, sample)
        report = finegrad.explain(decorated)
        for part in want:
            try:
                compare(got[part], want[part], op)
            except AssertionError as error:
                raise AssertionError(f"{part}, call {call + 1} ({report.mode}): {error}") from None
        if isinstance(want["result"], Exception):
            tally.counts["errors"] += 1
            return
        if call == 0:
            tally.counts["samples"] += 1
            tally.counts["native"] += report.native and not report.fallbacks
    tally.counts["replayed"] += report.mode == "replay"


def samples_of(op, per_dtype):
    torch.manual_seed(0)
    random.seed(0)
    samples = []
    for dtype in DTYPES:
        if op.supports_dtype(dtype, "cpu"):
            needs_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
            made = op.sample_inputs("cpu", dtype, requires_grad=needs_grad)
            samples += itertools.islice(made, per_dtype)
    if op.error_inputs_func is not None and samples:
        samples += [case.sample_input for case in op.error_inputs("cpu")]
    return samples


def check_op(op, tally, limit=None):
    """Checks the op's samples, or a seeded choice of at most `limit` of them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Some ops have thousands of samples, and making them takes longer than the checks.
        samples = samples_of(op, None if limit is None else 4 * limit)
        if limit is not None and len(samples) > limit:
            samples = random.Random(op.full_name).sample(samples, limit)
        tally.counts["ops"] += bool(samples)
        for sample in samples:
            try:
                check_sample(op, sample, tally)
            except AssertionError as error:
                tally.failures.append(f"{op.full_name}: {error}\n    {sample.summary():.400}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="only these ops")
    parser.add_argument("--native", action="store_true", help="only ops that finegrad implements")
    parser.add_argument("--samples", type=int, help="at most this many samples of each op")
    options = parser.parse_args()
    ops = [op for op in op_db if not options.names or op.name in options.names]
    ops = [op for op in ops if not options.native or has_native_op(op)]
    tally = Tally()
    for done, op in enumerate(ops):
        print(f"[{done + 1}/{len(ops)}] {op.full_name}", file=sys.stderr, flush=True)
        reported = len(tally.failures)
        check_op(op, tally, options.samples)
        if failures := tally.failures[reported:]:
            print(f"{len(failures)} failed, first {failures[0]}", flush=True)
    print(*(f"{count} {name}" for name, count in tally.counts.items()), sep=", ")
    print(f"{len(tally.failures)} failed")
    return bool(tally.failures)


if __name__ == "__main__":
    sys.exit(main())
