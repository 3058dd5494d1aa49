"""The account of a decorated function's last call."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from finegrad._jit.advice import advice_for
from finegrad._jit.decorator import runner_of
from finegrad._split.passes import Passes

_EXECUTORS = {
    "host": "on the host, with one transfer each way",
    "module": "on the device, as an exported module",
    "kernels": "on the device, as a CUDA graph of kernels",
}


@dataclass(frozen=True, repr=False)
class Explanation:
    """How a call ran. Print it for the whole account."""

    class Unbatched(NamedTuple):
        """A line whose ops take many steps."""

        place: str
        ops: int
        steps: int

    class Region(NamedTuple):
        """A custom Function's forward or backward, or a nested decorated function."""

        name: str
        paths: int
        hits: int
        """Calls that ran from those paths, apart from the ones inside a replay."""
        reason: str | None
        """Why it has none."""

    mode: Literal["eager", "replay"]
    reason: str | None = None
    """Why the call was not replayed, with the file and line where there is one."""
    remedy: str | None = None
    """What would remove that reason."""
    native: bool = False
    """Whether finegrad ran the call, and not the plain function."""
    calls: int = 0
    """Calls so far, apart from those inside another decorated function."""
    replays: int = 0
    """How many of them were replayed."""
    fallbacks: dict[str, int] = field(default_factory=dict)
    """Op name to count, of the ops that PyTorch ran for finegrad."""
    ops: int = 0
    """Ops recorded for the plan that was replayed."""
    steps: int = 0
    """Batched and fused steps that ran in their place."""
    backward_ops: int = 0
    backward_steps: int = 0
    backward_reason: str | None = None
    """Why the last backward pass through that plan could not become a plan itself."""
    unbatched: list[Unbatched] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    device: str | None = None
    """Where the call's tensors are, if not on the CPU."""
    executor: Literal["host", "module", "kernels"] | None = None
    """What computed its results, if it has a device."""
    executor_reason: str | None = None
    """Why that is the host, or a module in place of kernels."""
    backward_executor: Literal["host", "module", "kernels"] | None = None
    """The same for the last backward pass through a plan that runs on the device."""

    def __repr__(self) -> str:
        lines = [f"mode: {self.mode}" + ("" if self.native else " (the plain function)")]
        if self.reason:
            lines.append(f"reason: {self.reason}")
        if self.remedy:
            lines.append(f"  {self.remedy}")
        lines.append(f"replayed: {self.replays} of {self.calls} calls")
        if self.executor:
            lines.append(f"device: {self.device}; ran {_EXECUTORS[self.executor]}")
        if self.executor_reason:
            lines.append(f"  because {self.executor_reason}")
        if self.backward_executor:
            lines.append(f"  backward ran {_EXECUTORS[self.backward_executor]}")
        if self.mode == "replay":
            lines.append(f"forward: {self.ops} ops recorded, {self.steps} steps run")
        if self.backward_ops:
            lines.append(
                f"backward: {self.backward_ops} ops recorded, {self.backward_steps} steps run"
            )
        if self.backward_reason:
            lines.append(f"backward is eager: {self.backward_reason}")
        for name, paths, _, reason in self.regions:
            how = f"runs its Python, because {reason}" if reason else f"paths recorded: {paths}"
            lines.append(f"region {name}: {how}")
        if self.fallbacks:
            counts = sorted(self.fallbacks.items(), key=lambda item: -item[1])
            lines.append("run by PyTorch: " + ", ".join(f"{op} x{n}" for op, n in counts))
            lines.append("  Each costs microseconds. Move it out of the loop, or use native ops.")
        if self.unbatched:
            lines.append("lines that take the most steps:")
            lines += [
                f"  {place}: {ops} ops, {steps} steps" for place, ops, steps in self.unbatched
            ]
            lines.append(
                "  Independent ops of one shape and dtype share a step. A loop whose turns feed "
                "each other needs steps for every turn."
            )
        return "\n".join(lines)


def _by_line(sites: Iterable[tuple[str, int, int]]) -> list[Explanation.Unbatched]:
    lines: dict[str, Explanation.Unbatched] = {}
    for place, ops, steps in sites:
        earlier = lines.get(place, Explanation.Unbatched(place, 0, 0))
        lines[place] = Explanation.Unbatched(place, earlier.ops + ops, earlier.steps + steps)
    return sorted(lines.values(), key=lambda line: -line.steps)


def explain(decorated: object) -> Explanation:
    """Describe the last call of a function, method or module that `jit` returned, or of passes."""
    if isinstance(decorated, Passes):
        account = explain(decorated._jitted)
        if decorated._jitted._finegrad_replay is None or not account.native:
            return account
        return replace(account, reason="split replays only calls of many small ops")
    runner = runner_of(decorated)
    if runner is None:
        return Explanation("eager", "FINEGRAD_DISABLE is set", "Unset it to use finegrad.")
    report = runner.report()
    report["unbatched"] = _by_line(report.get("unbatched", ()))
    report["regions"] = [Explanation.Region(*region) for region in report["regions"]]
    if advice := advice_for(report.get("reason") or ""):
        report["remedy"] = advice
    return Explanation(**report)
