"""Programs as PyTorch users write them, one to a file."""

import importlib
import pkgutil

from .workload import Workload

NAMES = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "workload"]


def load(name: str, scale: int = 1) -> Workload:
    return importlib.import_module(f"{__name__}.{name}").build(scale)
