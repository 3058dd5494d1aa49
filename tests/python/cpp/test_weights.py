"""Weights pass between C++ and PyTorch as safetensors, and train alike on both sides."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from . import run_program


@pytest.fixture
def peer(tmp_path):
    def perform(task, tensors):
        save_file(tensors, tmp_path / "in", metadata={"format": "pt"})
        run_program("tests/cpp/peer", task, tmp_path / "in", tmp_path / "out")
        return load_file(tmp_path / "out")

    return perform


def make_net():
    convolution = nn.Conv2d(2, 3, (3, 2), stride=(2, 1), padding=(1, 0))
    pool = nn.Sequential(nn.AdaptiveAvgPool2d((2, 3)), nn.Flatten())
    image = nn.Sequential(convolution, nn.ReLU(), pool, nn.Linear(18, 4))
    return nn.ModuleDict({"image": image, "word": nn.Embedding(5, 4)})


def test_every_dtype_and_shape_comes_back_unchanged_and_aligned(peer, tmp_path):
    tensors = {
        'a "näme"\n': torch.tensor([True, False, True]),
        "b": torch.tensor([[-(2**31)], [7], [1]], dtype=torch.int32),
        "c": torch.tensor(2**62 + 1),
        "d": torch.tensor([torch.nan, -torch.inf, 1e-40]),
        "e": torch.linspace(0, 1, 24, dtype=torch.float64).view(2, 3, 4),
        "": torch.empty(2, 0),
    }
    assert_close(peer("copy", tensors), tensors, rtol=0, atol=0, equal_nan=True)
    written = (tmp_path / "out").read_bytes()
    start = 8 + int.from_bytes(written[:8], "little")
    for name, entry in json.loads(written[8:start]).items():
        assert (start + entry["data_offsets"][0]) % tensors[name].itemsize == 0


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.int16, torch.int8, torch.uint8]
)
def test_every_value_of_a_narrow_dtype_is_widened_exactly(peer, dtype):
    values = torch.arange(2**16).to(torch.int16).view(dtype)
    wide = values.float() if dtype.is_floating_point else values.int()
    assert_close(peer("copy", {"x": values})["x"], wide, rtol=0, atol=0, equal_nan=True)


def test_a_seed_initialises_linear_and_conv2d_as_in_pytorch(peer):
    torch.manual_seed(7)
    expected = make_net().image.state_dict(prefix="image.")
    state = peer("initialise", {"seed": torch.tensor(7)})
    assert_close({name: state[name] for name in expected}, expected, rtol=0, atol=1e-7)


OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adam": lambda p: torch.optim.Adam(p, lr=0.01, betas=(0.8, 0.9), eps=1e-4, weight_decay=0.01),
}


@pytest.mark.parametrize("task", OPTIMIZERS)
def test_a_state_dict_trained_in_cpp_is_the_one_that_pytorch_trains(peer, task):
    torch.manual_seed(0)
    net = make_net()
    images, words, labels = torch.randn(6, 2, 9, 8), torch.randint(5, (6,)), torch.randint(4, (6,))
    trained = make_net()
    batch = {"images": images, "words": words, "labels": labels}
    trained.load_state_dict(peer(task, net.state_dict() | batch))

    optimizer = OPTIMIZERS[task](net.parameters())
    for _ in range(6):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net.image(images) + net.word(words), labels).backward()
        optimizer.step()
    assert_close(trained.state_dict(), net.state_dict())
