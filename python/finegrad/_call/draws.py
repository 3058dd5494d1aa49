"""Asks this build of PyTorch whether several draws of random numbers can be made as one."""

from __future__ import annotations

import functools

import torch

_DRAWS = 35  # odd, and more than a block of any vectorised sampler


@functools.lru_cache(maxsize=256)
def can_join(
    method: str, parameters: tuple[float, ...], dtype: torch.dtype, size: int, spacing: int
) -> bool:
    """Whether one call gives the numbers of many calls of `size`, and leaves the same state.

    It does not where PyTorch seeds another library's sampler for each call, as it may with MKL.
    """
    apart, joined = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    rows = torch.empty(_DRAWS, size, dtype=dtype, device="cpu")
    for row in rows:
        getattr(row, method)(*parameters, generator=apart)
    line = rows.new_empty(rows.numel() * spacing)[::spacing]
    getattr(line, method)(*parameters, generator=joined)
    return line.equal(rows.flatten()) and apart.get_state().equal(joined.get_state())
