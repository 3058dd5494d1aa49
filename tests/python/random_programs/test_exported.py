"""The modules that `finegrad.export` makes of random programs agree with PyTorch."""

from .exported import check_export
from .generate import generate

SEEDS = range(100)


def test_exported_random_programs_agree_with_pytorch():
    verdicts = {seed: check_export(generate(seed)) for seed in SEEDS}
    assert {seed: str(v.failure) for seed, v in verdicts.items() if v.failure} == {}
    assert sum(verdict.replayed for verdict in verdicts.values()) >= 0.8 * len(SEEDS)
