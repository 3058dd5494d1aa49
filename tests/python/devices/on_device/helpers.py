"""What the tests on a device share."""

import torch
from torch.utils._pytree import tree_leaves

import finegrad
from finegrad import _cuda
from finegrad._native import Nvrtc

# The third call replays and traces its backward pass. The fourth checks the plan of that pass.
CALLS = 5


def use(executor, monkeypatch):
    monkeypatch.setenv("FINEGRAD_PLACE", "host" if executor == "host" else "device")
    monkeypatch.setenv("FINEGRAD_KERNELS", "1" if executor == "kernels" else "0")
    return executor


def observe(function, make_arguments, seed):
    """The results, the arguments afterwards, and the gradients of both."""
    torch.manual_seed(seed)
    arguments = make_arguments()
    leaves = [x for x in tree_leaves(arguments) if torch.is_tensor(x) and x.requires_grad]
    seen = tree_leaves((function(*arguments), arguments))
    outputs = [x for x in seen if torch.is_tensor(x) and x.grad_fn is not None]
    seeds = [torch.rand_like(x) for x in outputs]
    if outputs and leaves:
        seen += torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
    return seen


def assert_agrees(plain, make_arguments, executor=None, calls=CALLS, **tolerances):
    """Calls of the decorated `plain` give its values, on its devices. Returns that function."""
    function = finegrad.jit(plain)
    for seed in range(calls):
        got, expected = (observe(f, make_arguments, seed) for f in (function, plain))
        for ours, theirs in zip(got, expected, strict=True):
            if torch.is_tensor(theirs):
                torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerances)
            else:
                assert ours == theirs
    account = finegrad.explain(function)
    assert account.native, account
    if executor is not None:
        assert (account.mode, account.executor) == ("replay", executor), account
        assert account.backward_executor in (None, executor), account
    return function


def assert_nvrtc_compiles(sources):
    compiler = Nvrtc(_cuda.find_nvrtc())
    for source in set(sources):
        assert compiler.compile(source, 90).startswith(b"\x7fELF")


def wave(x):
    return torch.stack([x[i].sin() * x[i - 1] for i in range(len(x))])


def leaves(device, *shapes):
    return lambda: [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def warmed(plain, make_arguments):
    function = finegrad.jit(plain)
    for seed in range(CALLS):
        observe(function, make_arguments, seed)
    return function
