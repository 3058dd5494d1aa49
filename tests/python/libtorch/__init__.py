"""The libtorch adapter, through the C++ extension in tests/libtorch that `make test` builds."""

import torch

ops = torch.ops.finegrad_test
