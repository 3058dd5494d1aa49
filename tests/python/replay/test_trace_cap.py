"""A call of more ops than a trace may hold."""

import torch

import finegrad

CAP = 16_000_000
PARTS = 4_000


def test_it_runs_eagerly_and_says_so():
    @finegrad.jit
    def count(one):
        total = torch.zeros(PARTS, dtype=torch.int64)
        for _ in range(CAP // PARTS + 1):
            total += torch.stack([one] * PARTS)  # an op for each part
        return total.sum()

    for _ in range(3):
        assert count(torch.tensor(1)).item() == CAP + PARTS
    report = finegrad.explain(count)
    assert report.mode == "eager"
    assert f"longer than the cap of {CAP} ops" in report.reason
