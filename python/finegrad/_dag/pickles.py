"""How a DagNet's wiring is pickled: as plain data, which names nothing of finegrad's.

The module itself is its attributes, as any other is. A deep copy shares the wiring, and does not
come here.
"""

from __future__ import annotations

import copyreg
from collections import OrderedDict
from typing import Any

import torch

from finegrad._native import Wiring

# Of a whole pickled DagNet, the names of its attributes included.
FORMAT = 1


def _reduce(wiring: Wiring) -> tuple[Any, ...]:
    """It comes back as an OrderedDict, which `torch.load` trusts.

    A process that is being spawned gets each pickled tensor as shared memory, which must outlive
    the pickling. The wiring's would not, so they go as lists.
    """
    lists = {
        name: (tensor.flatten().tolist(), tensor.dtype, tuple(tensor.shape))
        for name, tensor in wiring.state().items()
    }
    return OrderedDict, ([("format", FORMAT), ("tensors", lists)],)


def restore(stored: Wiring | dict[str, Any]) -> Wiring:
    if isinstance(stored, Wiring):
        return stored
    if stored["format"] != FORMAT:
        raise ValueError(
            f"DagNet: expected a pickle of format {FORMAT}, got one of format {stored['format']}. "
            "Load it with the newer finegrad that saved it."
        )
    state = {
        name: torch.tensor(values, dtype=dtype, device="cpu").reshape(shape)
        for name, (values, dtype, shape) in stored["tensors"].items()
    }
    return Wiring.from_state(state)


copyreg.pickle(Wiring, _reduce)
