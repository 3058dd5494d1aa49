"""What the benchmarks found. A run is a folder with a JSON file for each benchmark."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from . import features

ROOT = Path(__file__).parents[1]
LATEST = ROOT / "build/bench"
WORKLOADS = "workloads"
BENCHMARKS = [WORKLOADS, *features.NAMES]

PYTORCH, VECTORISED, EAGER, JIT = "PyTorch", "vectorised", "replay=False", "jit"
COMPILE, JAX, CPP = "torch.compile", "JAX", "C++"
LARGE_OPS = "large_mlp"
"""The one workload without a loop. It is reported apart from the rest."""
OVER_THE_LIMIT, WRONG = "over the limit", "WRONG"


Row = dict[str, str]
"""Cells of Markdown, by their columns' titles."""


def file_of(benchmark: str, folder: Path) -> Path:
    return folder / f"{benchmark}.json"


@dataclass
class Saved:
    def save(self, path: Path) -> None:
        """Replaces the file in one move, so that an interruption leaves a whole one."""
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.part")
        draft.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")
        draft.replace(path)


@dataclass
class Table(Saved):
    """What a feature's benchmark found."""

    rows: list[Row] = field(default_factory=list)
    is_complete: bool = False

    @staticmethod
    def load(path: Path) -> "Table":
        return Table(**json.loads(path.read_text()))


@dataclass
class Measurement:
    """One contender on one workload at one scale. Times are in seconds."""

    workload: str
    scale: int
    contender: str
    failure: str | None = None
    """`OVER_THE_LIMIT`, `WRONG`, or "failed: " and why. No other figure counts then."""
    checked_against: str | None = None
    """None for the contender that gave the expected results."""
    error: float = 0
    warm_up: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    """How far the warm-up raised the peak resident size of the process."""
    steps: int = 0
    quartiles: list[float] = field(default_factory=list)
    turns: list[float] = field(default_factory=list)
    """The median step of each turn."""
    mode: str | None = None
    """How finegrad ran the last step, or how many graphs torch.compile made."""

    @property
    def seconds(self) -> float:
        return self.quartiles[1]

    @property
    def spread(self) -> float | None:
        """Half the distance between the outer quartiles, as a share of the median."""
        low, median, high = self.quartiles
        return (high - low) / 2 / median if self.steps > 1 else None


@dataclass
class Results(Saved):
    """What the benchmark of the workloads found."""

    machine: str
    limit: float
    """The seconds that a warm-up, or a turn, was allowed."""
    measurements: list[Measurement] = field(default_factory=list)

    def find(self, workload: str, scale: int, contender: str) -> Measurement | None:
        key = workload, scale, contender
        found = (m for m in self.measurements if (m.workload, m.scale, m.contender) == key)
        return next(found, None)

    def timed(self, workload: str, scale: int, contender: str) -> Measurement | None:
        """The measurement, if it has figures."""
        found = self.find(workload, scale, contender)
        return found if found and not found.failure else None

    def scales(self) -> list[int]:
        return sorted({m.scale for m in self.measurements})

    def loop_workloads(self, scale: int) -> list[str]:
        return sorted({m.workload for m in self.measurements if m.scale == scale} - {LARGE_OPS})

    def speed_up(self, workload: str, scale: int, contender: str) -> float | None:
        """Over PyTorch's loops."""
        loops, other = (self.timed(workload, scale, who) for who in (PYTORCH, contender))
        return loops.seconds / other.seconds if loops and other else None

    @staticmethod
    def load(path: Path) -> "Results":
        saved = json.loads(path.read_text())
        measurements = [Measurement(**fields) for fields in saved["measurements"]]
        return Results(saved["machine"], saved["limit"], measurements)
