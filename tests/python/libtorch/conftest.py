import pytest
import torch

from tests.python.cpp import BUILD


@pytest.fixture(scope="session", autouse=True)
def _extension():
    torch.ops.load_library(BUILD / "tests" / "libtorch" / "liblibtorch_extension.so")
