"""Seeded random programs, on which PyTorch, eager calls and replay must agree.

A program is the source of a Python module with `inputs(draw)`, `program(...)` and `ORDER`, the
order of the derivatives to compare. Read `scope`, `views`, `values`, `statements` and `generate`
for how one is written, then `check` and `shrink`.
"""
