import contextlib
import os
import warnings

import pytest
import torch

from .. import stand_in as standing_in
from .helpers import use

STAND_IN = standing_in.install() if os.environ.get("FINEGRAD_STAND_IN") else None


@pytest.fixture(autouse=True)
def device(monkeypatch):
    if STAND_IN is None and not torch.cuda.is_available():
        pytest.skip("no GPU")
    for name in ("FINEGRAD_PLACE", "FINEGRAD_KERNELS"):
        monkeypatch.delenv(name, raising=False)
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "finegrad.jit: a plan's")
        yield torch.device(standing_in.NAME if STAND_IN else "cuda", 0)


@pytest.fixture
def stand_in():
    if STAND_IN is None:
        pytest.skip("it looks inside the stand-in driver")
    yield STAND_IN
    STAND_IN.fail_in("")
    STAND_IN.stream = 0


@pytest.fixture(params=["host", "module", "kernels"])
def executor(request, monkeypatch):
    return use(request.param, monkeypatch)


@pytest.fixture(params=["module", "kernels"])
def device_executor(request, monkeypatch):
    return use(request.param, monkeypatch)


@pytest.fixture
def kernels(monkeypatch):
    use("kernels", monkeypatch)


@pytest.fixture
def compiled():
    """The source of each plan that the test gives the stand-in. A GPU compiles its own."""
    sources = STAND_IN.sources if STAND_IN else []
    sources.clear()
    return sources


@pytest.fixture
def waits():
    """A context that gives a list, with an item for each time that the host waits in it."""

    @contextlib.contextmanager
    def on_stand_in():
        seen, before = [], STAND_IN.counts.waits
        yield seen
        seen += range(STAND_IN.counts.waits - before)

    @contextlib.contextmanager
    def on_gpu():
        seen = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield seen
            finally:
                torch.cuda.set_sync_debug_mode("default")
        seen += [item for item in caught if "called a synchronizing" in str(item.message)]

    return on_stand_in if STAND_IN else on_gpu
