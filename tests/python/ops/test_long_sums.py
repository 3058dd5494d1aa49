"""A gradient that is summed from many like terms keeps about as many digits as PyTorch's."""

import pytest
import torch

import finegrad

F = torch.nn.functional
TURNS, READS = 200, 1000

# Each uses the elements of `w`, of shape [2, 2], many times. `k` holds READS zeros and ones.
USES = {
    "index": lambda w, k: w[k],
    "two indices": lambda w, k: w[k, k],
    "index of a view": lambda w, k: w[1][k],
    "embedding": lambda w, k: F.embedding(k, w),
    "gather": lambda w, k: w.gather(1, k.view(2, -1)),
    "index_select": lambda w, k: w.index_select(1, k),
    "take": lambda w, k: w.take(k),
    "a broadcast number": lambda w, k: k + w[0, 0],
    "a broadcast row": lambda w, k: k[:, None] + w[0],
    "a broadcast factor": lambda w, k: k[:, None, None] * w,
    "expand": lambda w, k: w.expand(READS, 2, 2),
    "repeat": lambda w, k: w.repeat(READS, 1),
    "matmul": lambda w, k: k.view(-1, 2).to(w.dtype) @ w,
    "linear": lambda w, k: F.linear(k.view(-1, 2).to(w.dtype), w, w[0]),
    "where": lambda w, k: torch.where(k[:, None] > 0, w[0], w[1]),
}


# Each reads a broadcast `w` at all the positions in `k`.
READS_OF_A_BROADCAST = {
    "index": lambda w, k: w[0, 0].expand(len(k))[k],
    "mask": lambda w, k: w.expand(len(k), 2, 2)[k >= 0],
    "index_select": lambda w, k: w.expand(len(k), 2, 2).index_select(0, k),
    "gather": lambda w, k: w[0].expand(len(k), 2).gather(1, k[:, None] % 2),
}


def check_digits(loss, k):
    def gradient(function, dtype):
        w = torch.ones(2, 2, dtype=dtype, requires_grad=True)
        return torch.autograd.grad(function(w, k), w)[0].double()

    exact, function = gradient(loss, torch.float64), finegrad.jit(loss)
    for _ in range(4):
        torch.testing.assert_close(gradient(function, torch.float32), exact, rtol=5e-5, atol=0)
    assert finegrad.explain(function).mode == "replay"


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_loop_of_wide_uses(use):
    ks = torch.randint(2, (TURNS, READS), generator=torch.Generator().manual_seed(0))
    check_digits(lambda w, ks: sum((use(w, k) * 0.1).sum() for k in ks), ks)


@pytest.mark.parametrize("read", READS_OF_A_BROADCAST.values(), ids=READS_OF_A_BROADCAST)
def test_one_wide_read_of_a_broadcast_tensor(read):
    check_digits(lambda w, k: (read(w, k) * 0.1).sum(), torch.arange(TURNS * READS))
