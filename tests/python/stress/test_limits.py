"""At the end of memory, of a trace's room and of 32 bits, finegrad is right or says why not."""

import resource

import pytest
import torch

import finegrad

from .processes import memory, run_alone
from .test_flat_memory import loop


def check_that_it_works():
    x, w = torch.rand(4), torch.ones(2, requires_grad=True)
    function = finegrad.jit(loop)
    for _ in range(4):
        got, expected = (torch.autograd.grad(f(x, w), w) for f in (function, loop))
        torch.testing.assert_close(got, expected)
    assert finegrad.explain(function).mode == "replay"


def one_large_result(x):
    return (x.expand(1 << 15, 1 << 15) * 2).sum()


def an_endless_tape(x):
    while True:
        x = x * x + x


def run_out_of_memory(name):
    torch.set_num_threads(1)
    check_that_it_works()
    function, x = finegrad.jit(globals()[name]), torch.zeros(1, requires_grad=True)
    limit = memory("VmSize") + (400 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    for _ in range(3):
        with pytest.raises(MemoryError):
            function(x).backward()
        check_that_it_works()


@pytest.mark.parametrize("body", [one_large_result, an_endless_tape])
def test_a_failed_allocation_is_a_memory_error_and_is_survived(body):
    run_alone(run_out_of_memory, body.__name__)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.zeros(1 << 32, 1 << 32),
        lambda x: torch.empty(1 << 62),
        lambda x: x.expand(1 << 40, 1 << 40) + 1,
        lambda x: x.repeat(1 << 40, 1 << 40),
        lambda x: x.view(1 << 32, 1 << 32, -1),
        lambda x: torch.cat([x.expand(1 << 62)] * 5),
        lambda x: torch.nn.functional.pad(x, (2**63 - 1, 2**63 - 1)),
        lambda x: torch.nn.functional.pad(x, (-(2**63), 1)),
        lambda x: torch.diag_embed(x, 2**63 - 1),
        lambda x: x.repeat_interleave(1 << 62),
        lambda x: torch.stack([x.expand(1 << 62)] * 4),
        lambda x: torch.eye(1 << 32),
        lambda x: torch.arange(1 << 62),
        lambda x: x.expand(1 << 32, 1) @ x.expand(1, 1 << 32),
    ],
)
def test_a_size_that_overflows_is_refused(make):
    with pytest.raises((RuntimeError, MemoryError)):
        finegrad.jit(make)(torch.ones(1))


def use_many_elements():
    count = (1 << 31) + 64
    flags = torch.zeros(count, dtype=torch.bool)

    @finegrad.jit
    def function(flags, at):
        others = ~flags
        others[at] = False
        return others.view(-1, 64)[-1].clone(), others[at - 1], others.all(), others[:-64].all()

    for at in (count - 1, count - 2, count - 3):
        last, before, all_, all_but_last = function(flags, torch.tensor(at))
        assert last.logical_not().nonzero().item() == at - (count - 64)
        assert (bool(before), bool(all_), bool(all_but_last)) == (True, False, True)
    assert finegrad.explain(function).mode == "replay"


def test_a_tensor_of_more_than_2_to_the_31_elements():
    run_alone(use_many_elements)
