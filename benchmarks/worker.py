"""Runs a contender in a process of its own, so that costs stay apart and it can be stopped."""

import contextlib
import multiprocessing
import os
import resource
import signal
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from .contenders import CONTENDERS
from .results import OVER_THE_LIMIT
from .step import Step
from .workloads import load

CHECKED_SEED = 0
TURN_SECONDS = 0.025


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def settle_allocator() -> None:
    """Makes malloc keep freed memory, as it does in any process that has freed a large tensor.

    Until then it returns blocks of a megabyte to the system and faults them in again, which can
    make a step of PyTorch or JAX several times slower than in real training.
    """
    torch.empty(30 * 2**20, dtype=torch.uint8)


class Trial:
    """What the process does. Only the checked step ever sees a seed twice."""

    def __init__(self, name: str, scale: int, contender: str) -> None:
        settle_allocator()
        self.contender = CONTENDERS[contender]
        self.prepared = self.contender.prepare(name, scale)
        self.seed = CHECKED_SEED
        load(name, scale).inputs(self.seed)  # so that one set of inputs does not count as memory

    def time_step(self) -> float:
        self.seed += 1
        return self.prepared.step(self.seed).seconds

    def checked_step(self) -> Step:
        return self.prepared.step(CHECKED_SEED)

    def warm_up(self) -> tuple[list[float], int, Step]:
        """The checked step comes last, so that a plan that froze an earlier value fails."""
        before = peak_bytes()
        times = [self.time_step() for _ in range(self.contender.warm_up_steps - 1)]
        checked = self.checked_step()
        return [*times, checked.seconds], peak_bytes() - before, checked

    def turn(self) -> list[float]:
        """The first step refills the caches after the others' turns, unless it is the only one."""
        end = time.perf_counter() + TURN_SECONDS
        times = [self.time_step()]
        while time.perf_counter() < end:
            times.append(self.time_step())
        return times[1:] or times

    def mode(self) -> str | None:
        return self.prepared.mode()


class Failure(Exception):
    """Says why a contender has no figures."""


def serve(pipe: Connection, scratch: str, name: str, scale: int, contender: str) -> None:
    os.setsid()  # so that the compilers that it starts end with it
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TMPDIR"] = scratch  # no warm cache
    # Under the inherited method, any lock that a library makes would outlive a killed process.
    multiprocessing.set_start_method("fork", force=True)
    try:
        trial = Trial(name, scale, contender)
        pipe.send(None)
        while True:
            pipe.send(pipe.recv()(trial))
    except (EOFError, BrokenPipeError):
        return
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        pipe.send(Failure(f"failed: {type(error).__name__}: {first_line}"))


class Worker(contextlib.AbstractContextManager):
    """The process, from outside. It sleeps between requests."""

    def __init__(self, name: str, scale: int, contender: str) -> None:
        context = multiprocessing.get_context("forkserver")
        # PyTorch imports the second on its first backward pass with weights. finegrad is left to
        # the child, as it uses no threads in a process that was forked after importing it.
        context.set_forkserver_preload(["torch", "torch.fx.experimental.symbolic_shapes"])
        self.scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.pipe, theirs = context.Pipe()
        arguments = theirs, self.scratch.name, name, scale, contender
        self.process = context.Process(target=serve, args=arguments)
        self.process.start()
        theirs.close()

    def wait_until_ready(self) -> None:
        self.receive(limit=None)

    def ask(self, method: Callable[[Trial], Any], limit: float) -> Any:
        """Raises `Failure` if the method raises, crashes or takes over `limit` seconds."""
        with contextlib.suppress(BrokenPipeError):  # `receive` reports how the process ended
            self.pipe.send(method)
        return self.receive(limit)

    def receive(self, limit: float | None) -> Any:
        if not self.pipe.poll(limit):
            raise Failure(OVER_THE_LIMIT)
        try:
            answer = self.pipe.recv()
        except (EOFError, ConnectionResetError):
            self.process.join()
            raise Failure(f"failed: exit status {self.process.exitcode}") from None
        if isinstance(answer, Failure):
            raise answer
        return answer

    def stop(self) -> None:
        if self.pipe.closed:
            return
        self.pipe.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()
        self.scratch.cleanup()

    def __exit__(self, *_: object) -> None:
        self.stop()
