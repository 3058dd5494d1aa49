"""The custom Functions that programs may call. Their source is copied into those that do."""

import torch


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.sigmoid(x)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        s = torch.sigmoid(x)
        return grad * (s + x * s * (1 - s))


class Surrogate(torch.autograd.Function):
    """Saves its output, and its backward is not its derivative."""

    @staticmethod
    def forward(ctx, x):
        y = torch.sin(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        passed = grad / (1 + y * y)
        passed *= 0.75
        return passed


class Rotate(torch.autograd.Function):
    """Two outputs, either of which may go unused, and no gradient where none is needed."""

    @staticmethod
    def forward(ctx, x, y):
        return 0.6 * x + 0.8 * y, 0.8 * x - 0.6 * y

    @staticmethod
    def backward(ctx, first, second):
        for_x = 0.6 * first + 0.8 * second if ctx.needs_input_grad[0] else None
        for_y = 0.8 * first - 0.6 * second if ctx.needs_input_grad[1] else None
        return for_x, for_y


class Damp(torch.autograd.Function):
    """Keeps a Python number on its context."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


FUNCTIONS = [Swish, Surrogate, Rotate, Damp]
