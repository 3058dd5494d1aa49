"""Makes the code that fx generates read like what a person would write."""

from __future__ import annotations

import linecache
import os
import re

_SLICE = r"slice\((None|\d+), (None|\d+), (None|\d+)\)"
_SUBSCRIPT = re.compile(rf"(?P<start>\w+ = \w+)\[\(?(?P<indices>(?:{_SLICE}|\d+|, )+)\)?\]")
_FREES = re.compile(r";  (.*) = None\n")


def comment_for(place: str) -> str:
    """The name and the text of the line at "file:line"."""
    file, _, line = place.rpartition(":")
    text = f"{os.path.basename(file)}:{line}  {linecache.getline(file, int(line)).strip()}"
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    # fx would take the line for a marker of its own.
    return f"# {text.rstrip()}".replace("# COUNTER", "#  COUNTER")


def _with_colons(found: re.Match[str]) -> str:
    return ":".join(found.groups()).replace("None", "").removesuffix(":")


def tidy(comments: dict[str, str], body: list[str]) -> list[str]:
    """fx gives each statement as one piece, and what it frees after that as the next."""
    pieces = list(body)
    for i, piece in enumerate(body):
        name, is_assigned, value = piece.partition(" = ")
        if not (is_assigned and name.isidentifier()):
            continue
        if found := _SUBSCRIPT.fullmatch(piece):
            piece = f"{found['start']}[{re.sub(_SLICE, _with_colons, found['indices'])}]"
        frees = _FREES.fullmatch(body[i + 1]) if i + 1 < len(body) else None
        if frees and name in (freed := frees[1].split(" = ")):
            freed.remove(name)
            piece, pieces[i + 1] = value, f";  {' = '.join(freed)} = None\n" if freed else "\n"
        pieces[i] = f"\n{comments[name]}\n{piece}" if name in comments else piece
    return pieces
