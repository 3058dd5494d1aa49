"""An epoch of the two Fashion-MNIST examples, by what they print."""

import re
import sys
from collections.abc import Iterator

from ..results import ROOT, Row
from .instruments import BUILD, output_of, verdict

COMMANDS = {
    "C++": [BUILD / "examples/fashion_mnist"],
    "Python": [sys.executable, ROOT / "examples/fashion_mnist.py"],
}
TARGET_SECONDS = 60


def measure(*options: str) -> Iterator[Row]:
    for language, command in COMMANDS.items():
        printed = output_of(*command, *options)
        ((taken, accuracy),) = re.findall(r"([\d.]+) s, test accuracy ([\d.]+%)", printed)
        yield {
            "Program": language,
            "Epoch": f"{taken} s",
            "Test accuracy": accuracy,
            "Target": verdict(f"{TARGET_SECONDS} s", float(taken) < TARGET_SECONDS),
        }
