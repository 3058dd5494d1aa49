"""Decides whether the module that `finegrad.export` makes of a program agrees with PyTorch."""

import contextlib
import io
import traceback

import numpy as np

import finegrad

from .check import Failure, Reference, Verdict, nested_call_decorated
from .draw import Draw
from .run import run

EXPORT = "export"


def reference_for(source, module):
    """A module with a backward graph of its own has no second derivatives."""
    has_own_backward = any("with_backward" in name for name, _ in module.named_children())
    return Reference(source + "\nORDER = 1\n" * has_own_backward)


def without_missing(results, expected):
    """A vectorised op gives zeros to a lane that it does not use, where a loop gives nothing."""
    for key, got in results.items():
        if expected[key] is None and got is not None and not got.any():
            results[key] = None
        elif got is None and expected[key] is not None and not expected[key].any():
            results[key] = np.zeros_like(expected[key])
    return results


def returns_a_chosen_view(reference):
    """A view that a tensor has chosen is a copy in an exported module."""
    calls = [reference.function(*reference.module.inputs(Draw(call))) for call in range(12)]
    return len({tuple(x.storage_offset() for x in outputs) for outputs in calls}) > 1


def check_export(source):
    """It counts as replayed if most calls pass the module's checks. PyTorch runs the others."""
    try:
        reference = Reference(source)
    except Exception as error:
        return Verdict(rejection=f"{type(error).__name__}: {error}")
    declined = []

    def function(*arguments):
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                return module(*arguments)
        except (AssertionError, RuntimeError) as error:
            if not str(error).startswith(("export: a ", "export: expected `")):
                raise
            declined.append(str(error))
            return reference.function(*arguments)

    try:
        with nested_call_decorated(reference.module):
            module = finegrad.export(reference.module.program, *reference.module.inputs(Draw(0)))
        if reference.module.ORDER == 2:
            reference = reference_for(source, module)
        results = without_missing(run(reference.module, function), reference.results)
    except Exception as error:
        if str(error).startswith("export: cannot export"):
            return Verdict(reason=str(error))
        return Verdict(
            failure=Failure(EXPORT, type(error).__name__, traceback.format_exc(limit=-2))
        )
    # Which results can have a gradient shows in the gradients themselves.
    ignored = ["requires_grad", *["aliasing of"] * returns_a_chosen_view(reference)]
    results |= {key: value for key, value in reference.results.items() if key[1] in ignored}
    failure = reference.compare(EXPORT, results)
    return Verdict(failure=failure, replayed=len(declined) < 2, reason=next(iter(declined), None))
