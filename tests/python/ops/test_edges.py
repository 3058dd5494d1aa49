"""Ties, kinks, infinities and arguments beyond a native op all give PyTorch's answer."""

import pytest
import torch

import finegrad

from .harness import assert_agrees, check_eagerly

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 3.0, -3.0, 6.0, 30.0, -30.0]
UNBOUNDED = [float("inf"), -float("inf"), float("nan")]
F = torch.nn.functional

KINKED = {
    "abs": torch.abs,
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "celu": F.celu,
    "selu": F.selu,
    "softplus": lambda x: F.softplus(x, 2, 6),
    "logsigmoid": F.logsigmoid,
    "hardtanh": F.hardtanh,
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "threshold": lambda x: F.threshold(x, 0.5, 2),
    "clamp": lambda x: x.clamp(-1, 1),
    "clamp by tensors": lambda x: torch.clamp(
        *torch.broadcast_tensors(x, x[:, None], x[:, None, None])
    ),
    "maximum": lambda x: torch.maximum(x, x[:, None]),
    "sqrt": lambda x: x**0.5,
    "power of zero": lambda x: x**0,
    "smooth_l1": lambda x: F.smooth_l1_loss(x, torch.zeros_like(x), reduction="none"),
    "bce at the ends": lambda x: F.binary_cross_entropy(x[:5].abs(), x[:5].detach().abs().flip(0)),
    "bce with logits": lambda x: F.binary_cross_entropy_with_logits(x, x.sigmoid()),
    "kl_div of zeros": lambda x: F.kl_div(x, x.detach().relu(), reduction="none"),
    "norm of zeros": lambda x: [x[:2].norm(p) for p in (1, 2, 3, float("inf"))],
    "std of equals": lambda x: (x[:2] + 1).std(),
    "normalize zeros": lambda x: F.normalize(x[:2], dim=0),
    "cosine of zeros": lambda x: F.cosine_similarity(x[:2], x[2:4], dim=0),
    "max of ties": lambda x: (x.abs().max(), x.abs().max(0), x.abs().min(0), x.abs().amin(0)),
    "sort of ties": lambda x: (x.abs().sort(), x.abs().sort(descending=True)),
    "products with zeros": lambda x: (x.cumprod(0), x[1:].flip(0).cumprod(0), x[1:].prod()),
    "all ignored": lambda x: F.cross_entropy(x[None], torch.tensor([-100])),
}
INFINITE = {
    "logsumexp": lambda x: torch.stack(torch.broadcast_tensors(x, x[:, None])).logsumexp(0),
    "softmax": lambda x: (x[:-3].softmax(0), x[[0, 2, -2]].softmax(0), x[[2, -2]].log_softmax(0)),
    "nan_to_num": torch.nan_to_num,
    "masked_fill": lambda x: x.masked_fill(~x.isfinite(), 1),
    "tril": lambda x: x.expand(3, -1).tril(),
    "max": lambda x: (x.max(0), x.min(0), x[:-1].max(0)),
    "sort": lambda x: (x.sort(), x.sort(descending=True), x.topk(2)),
    "running extremes": lambda x: (x.abs().cummax(0), x.abs().cummin(0), x.roll(5).cummin(0)),
    "huber": lambda x: F.huber_loss(x[:-1], torch.zeros_like(x[:-1]), reduction="none"),
    "clamp": lambda x: x.clamp(-1, 1),
}


def assert_native_and_right(function, values, dtype):
    def arguments():
        return [torch.tensor(values, dtype=dtype, requires_grad=True)]

    decorated = finegrad.jit(lambda x: function(x))
    reports = [assert_agrees(function, decorated, arguments) for _ in range(3)]
    assert reports[0].fallbacks == {}
    assert reports[-1].mode == "replay", reports[-1].reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", KINKED)
def test_gradients_at_ties_and_kinks(name, dtype):
    assert_native_and_right(KINKED[name], SPECIAL, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", INFINITE)
def test_infinities_and_nan(name, dtype):
    assert_native_and_right(INFINITE[name], SPECIAL + UNBOUNDED, dtype)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "source",
    [
        "t = torch.zeros(3, 4); torch.add(n, k, out=t); t",
        "x.round(decimals=1)",
        "x.sum(dtype=torch.float16)",
        "x.any(dim=())",
        "x * 1j",
        "x.view(torch.int32)",
        "x.view(1, 1, 1, 1, 1, 1, 1, 3, 4).sum()",
        "x.norm(0.5)",
        "x.var(correction=12)",
        "linalg.norm(x, 2)",
        "torch.det(a * 0)",
        "torch.zeros(2, dtype=torch.uint8)",
        "torch.zeros(2, device='meta').device",
        "torch.tensor(np.ones(2, np.uint8))",
        "torch.addmm(x * nan, y, a, beta=0)",
        "k.flatten().topk(3)",
        "cube[None].contiguous(memory_format=torch.channels_last).stride()",
        "n.scatter(0, grid, 2, reduce='add')",
        "F.pad(cube, (1, -1), mode='reflect')",
        "F.mse_loss(x, v)",
        "F.mse_loss(x, y, reduce=False)",
        "F.embedding(rows, x, scale_grad_by_freq=True)",
    ],
)
def test_what_is_beyond_a_native_op_runs_in_pytorch(source):
    assert check_eagerly(source) != {}


@pytest.mark.parametrize(
    ("scores", "fallbacks"),
    [("[0, 3, 0, 2, 0, 0]", {}), ("[0, 3, 2, 0, 2, 1]", {"topk": 1}), ("[1, nan, 2, 0, 0]", {})],
)
def test_topk_minds_only_the_ties_that_decide_its_result(scores, fallbacks):
    assert check_eagerly(f"(torch.tensor({scores}) * weights[0]).topk(2)") == fallbacks
