"""Advice for a plan that misses on a value, chosen by what the line that read the value does."""

from __future__ import annotations

import linecache
import re

_MISS = re.compile(r"(a value read from a tensor|nonzero: [\w ]+) has changed at (.+):(\d+)")

_FOR_A_MASK = (
    "The size of `x[mask]` follows the mask's values. Keep the shape: write "
    "`torch.where(mask, new, x)` for `x[mask] = ...`, and `torch.where(mask, x, 0).sum()` for "
    "`x[mask].sum()`."
)
# The first whose pattern the line has.
_BY_PATTERN = {
    r"\bsorted\(|\bheapq\.|\bheap(push|pop)\w*\(|\.sort\((\)$|key|reverse)|\bkey=": (
        "Python compares the values to order them. Stack the scores into a tensor, call `topk`, "
        "`argsort` or `argmax`, and index the stacked candidates with the positions."
    ),
    r"^while\b|\b(break|return)\b": (
        "The loop ends at a different turn each time. Move the loop into a function of its own "
        "and decorate that too: each of its calls may then end at its own turn. Or run a fixed "
        "number of turns, and hold finished values with `torch.where`."
    ),
    r"^(?!(el)?if\b).*(?<![.\w])(min|max)\(": (
        "Python's `min` and `max` branch on the values. Use `torch.minimum`, `torch.maximum` or "
        "`clamp`."
    ),
    r"\brange\(": (
        "The number of turns follows a tensor's value. Run the most turns and mask the spare "
        "ones, or move the loop into a function of its own and decorate that too."
    ),
    # What is left reads no single value, so its subscript is a mask.
    r"^(?!.*\b(if|elif|and|or|not|assert|item|tolist|int|float|bool)\b)"
    r".*(\[[^]:]*[\w)]\]|nonzero|masked_select)": _FOR_A_MASK,
}


def advice_for(reason: str) -> str | None:
    """None unless there is something more exact to say than for an `if`."""
    miss = _MISS.fullmatch(reason)
    if miss is None:
        return None
    if miss[1].startswith("nonzero"):
        return _FOR_A_MASK
    line, following = (linecache.getline(miss[2], int(miss[3]) + n).strip() for n in (0, 1))
    if line.endswith(":") and re.match(r"(break|return)\b", following):
        line += f" {following}"
    line = line.removeprefix("return ")
    return next((text for pattern, text in _BY_PATTERN.items() if re.search(pattern, line)), None)
