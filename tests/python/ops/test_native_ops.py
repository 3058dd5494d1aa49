"""Every native op has PyTorch's value and gradient, eagerly and on replay, with no fallback."""

import collections
import contextlib

import pytest
import torch

import finegrad
from finegrad import _native

from .calls import CALLS, default_calls
from .harness import Program, check, differentiable, seeded

BY_NAME = collections.defaultdict(list)
for call in CALLS:
    BY_NAME[call.name].append(call)

# Aliases share their code, so one name of each row stands for the others in the slower tests.
MAIN_NAMES = sorted({names[0] for names, _ in _native.op_rows() if names})


@contextlib.contextmanager
def naming(call):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{call.source}: {error}") from error


def check_calls(name, dtype):
    for call in BY_NAME[name]:
        with naming(call):
            check(call.source, dtype, reads_values=call.reads_values)


@pytest.mark.parametrize("name", sorted(BY_NAME))
def test_every_spelling_agrees_with_pytorch(name):
    check_calls(name, torch.float32)


@pytest.fixture(params=_native.simd_targets())
def simd_target(request):
    _native.use_simd_target(request.param)
    yield
    _native.use_simd_target(_native.simd_targets()[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_op_agrees_with_pytorch_on_each_simd_target(simd_target, dtype):
    for name in MAIN_NAMES:
        check_calls(name, dtype)


def has_a_true_gradient(call):
    """False where a gradient is withheld on purpose, or float32 hides a small difference."""
    pads = call.name == "F.embedding" and call.arguments.count(",") == 2
    is_withheld = "detach" in call.arguments or "hard=True" in call.arguments
    return not (pads or is_withheld or call.name == "Tensor.float")


@pytest.mark.parametrize("name", MAIN_NAMES)
def test_first_and_second_derivatives_match_finite_differences(name):
    # The fast mode of gradgradcheck breaks on a gradient that is constant, in PyTorch too.
    fast = "copysign" not in name
    for call in filter(has_a_true_gradient, BY_NAME[name]):
        program = Program(call.source)
        arguments = program.arguments(dtype=torch.float64)
        outputs = differentiable(program.function(*arguments))
        if not differentiable(arguments) or not any(t.numel() for t in outputs):
            continue
        decorated = finegrad.jit(program.function)

        def function(*arguments):
            return tuple(differentiable(seeded(decorated, *arguments)))

        with naming(call):
            assert torch.autograd.gradcheck(function, arguments, fast_mode=fast)
            assert torch.autograd.gradgradcheck(function, arguments, fast_mode=fast)


def fits(signature, arguments):
    parameters = signature.replace("~", "")
    program = Program(f"(lambda {parameters}: True)({arguments})")
    try:
        return program.function(*program.arguments())
    except TypeError:
        return False


def test_every_name_in_the_table_has_a_case():
    assert {name for names, _ in _native.op_rows() for name in names} == set(BY_NAME)


@pytest.mark.parametrize("name", ["log1p", "atan2", "isnan", "bitwise_xor"])
def test_an_elementwise_row_needs_no_case_of_its_own(name):
    spellings = {f"torch.{name}", f"Tensor.{name}", f"Tensor.{name}_"} & set(BY_NAME)
    calls = default_calls(set(BY_NAME) - spellings)
    assert {call.name for call in calls} == spellings
    for call in calls:
        check(call.source)


def test_every_row_has_a_case_that_fits_its_signature():
    untested = [
        (names, signature)
        for names, signature in _native.op_rows()
        if names and not any(fits(signature, c.arguments) for n in names for c in BY_NAME[n])
    ]
    assert untested == []
