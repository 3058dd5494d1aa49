"""Two gloo processes under torchrun get the gradients that one process gets on all the data."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import finegrad

from . import train


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    # The ranks meet through files, since a TCP store would listen on every interface.
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "PYTHONPATH": str(Path(finegrad.__file__).parents[1]),
    }
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={train.RANKS}"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
        *(f"--rdzv-endpoint={folder / 'rendezvous'}", train.__file__, folder),
    ]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(train.RANKS)]


@pytest.mark.parametrize("name", train.CASES)
def test_each_rank_has_the_gradients_of_one_process(ranks, name):
    expected = train.train_alone(name)
    for rank in ranks:
        gradients, mode = rank[name]
        torch.testing.assert_close(gradients, expected)
        assert mode in (None, "replay")
