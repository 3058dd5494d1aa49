"""Loop-heavy PyTorch programs, and the benchmarks that check and time finegrad.

`suite` runs them all and saves the results, and `report` puts those in the docs. `__main__` is the
benchmark of the `workloads`: `measure` lets the `contenders` take turns, each in a `worker`. The
other benchmarks are in `features`, but for `cuda`, which needs a GPU.
"""
