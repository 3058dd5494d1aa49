"""The tensors that the cases refer to by name."""

import torch

SHAPES = {
    "s": (),
    "r": (),
    "u": (4,),
    "v": (4,),
    "w": (3,),
    "x": (3, 4),
    "y": (3, 4),
    "z": (4, 5),
    "column": (3, 1),
    "one": (1,),
    "cube": (2, 3, 4),
    "deck": (2, 4, 5),
    "wide": (2, 37),  # longer than any SIMD vector, with a remainder
    "empty": (0, 4),
    "a": (4, 4),
    "gates3": (12, 4),
    "gates4": (16, 4),
    "bias3": (12,),
    "bias4": (16,),
}


def make_inputs(seed, dtype):
    """Name to a function that makes that tensor, with values that depend on the seed."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=dtype)

    def uniform(*shape):
        return 0.1 + 0.8 * torch.rand(shape, generator=generator, dtype=dtype)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator)

    def regular(*batch):
        return 0.3 * normal(*batch, 4, 4) + 2 * torch.eye(4, dtype=dtype)

    makers = {name: lambda shape=shape: normal(*shape) for name, shape in SHAPES.items()}
    return makers | {
        "p": lambda: uniform(3, 4),
        "q": lambda: uniform(3, 4),
        "unit": lambda: uniform(2, 37),
        "above_one": lambda: 1 + uniform(2, 37),
        "strided": lambda: normal(8, 3).t()[:, ::2],
        "regular": regular,
        "regulars": lambda: regular(2),
        "n": lambda: integers(-9, 10, 3, 4),
        "k": lambda: integers(1, 4, 3, 4),
        "n32": lambda: integers(-9, 10, 3, 4).int(),
        "i": lambda: integers(0, 3),
        "j": lambda: integers(-3, 3),
        "rows": lambda: integers(0, 3, 5),
        "columns": lambda: integers(0, 4, 5),
        "classes": lambda: integers(0, 4, 3),
        "grid": lambda: integers(0, 3, 2, 4),
        "order": lambda: torch.randperm(3, generator=generator),
        "orders": lambda: uniform(3, 4).argsort(1),
        "mask": lambda: uniform(3, 4) > 0.5,
        "other_mask": lambda: uniform(3, 4) > 0.5,
        "row_mask": lambda: torch.tensor([True, False, True]),
        "weights": lambda: uniform(4),
    }


# The floating-point inputs that get no gradient.
CONSTANTS = {"weights"}
