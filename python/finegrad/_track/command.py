"""The `finegrad` command. `finegrad track train.py` watches a few steps of an unchanged script."""

from __future__ import annotations

import argparse
import builtins
import contextlib
import os
import sys
import types
from collections.abc import Iterator, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path

from finegrad import _native
from finegrad._track import pytorch
from finegrad._track.recording import Log, Recording

_FORMATS = (".html", ".json", ".csv")


def _say(text: str) -> None:
    print(f"finegrad: {text}", file=sys.__stderr__, flush=True)


class _Watch:
    """Records from the start, in case the script takes one step only. When that ends, it begins
    again, since a first step is mixed with the set-up and is slower than the others."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._entry = sys._getframe(1)
        self._steps = 0
        self._first: Recording | None = None
        self._recording: Recording | None = None
        self._installed = contextlib.ExitStack()
        self._process = os.getpid()
        self.is_written = False

    def __enter__(self) -> _Watch:
        self._begin()
        self._is_innermost = self._installed.enter_context(pytorch.watching(self._around_step))
        Recording.give_way = self._finish
        return self

    def __exit__(self, *_error: object) -> None:
        self._finish()
        self._installed.close()

    def _begin(self) -> Recording:
        self._recording = Recording(None, self._options.max_events, self._entry)
        self._recording.start()
        return self._recording

    @contextlib.contextmanager
    def _around_step(self) -> Iterator[None]:
        recording = self._recording
        with recording.around_step() if recording else contextlib.nullcontext():
            yield
        self._steps += 1
        if recording and self._steps == 1:
            recording.stop()
            self._first, Recording.give_way = recording, None
            self._begin().adopt(recording)
            Recording.give_way = self._finish
        elif recording and self._steps > self._options.steps:
            self._finish()
            if self._options.exit:
                raise SystemExit
        # Hooks form a stack, so the tracker's can leave only when the script has none above them.
        if self._recording is None and self._is_innermost():
            self._installed.close()

    def _finish(self) -> None:
        recording, self._recording = self._recording, None
        first, self._first = self._first, None
        Recording.give_way = None
        if recording is None or os.getpid() != self._process:
            return
        recording.stop()
        self._report(first if first and self._steps == 1 else recording)

    def _report(self, recording: Recording) -> None:
        log = Log._of(recording)
        print(log, file=sys.__stdout__, flush=True)
        if warning := recording.tracker.warning():
            _say(warning.replace("max_events", "--max-events"))
        if self._steps == 0:
            _say(
                "no call of backward() was seen on the main thread; the report covers all that ran"
            )
        self.is_written = True
        for path in self._options.output:
            try:
                log.save(path)
                _say(f"wrote {path}")
            except (OSError, RuntimeError) as error:  # which must not end the training
                self.is_written = False
                _say(str(error))


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def _output(text: str) -> Path:
    path = Path(text).absolute()  # the script may change its directory
    if path.suffix.lower() not in _FORMATS:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(_FORMATS)}, got {text!r}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {path.parent} does not exist")
    return path


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="finegrad", allow_abbrev=False)
    track = parser.add_subparsers(dest="command", required=True).add_parser(
        "track",
        allow_abbrev=False,  # or each new option could break a command that worked
        usage="finegrad track [options] script.py [args ...]",
        help="watch a few training steps of a script, and report on its tensors and slow loops",
        description="Runs a script unchanged, watches a few of its steps and prints a report. "
        "A step ends with each call of backward().",
    )
    add = track.add_argument
    add("--steps", type=_positive, default=3, metavar="N", help="to watch after the first (3)")
    add(
        *("-o", "--output"),
        type=_output,
        action="append",
        metavar="FILE",
        help="an .html, .json or .csv file to write; may be repeated (SCRIPT.track.html)",
    )
    add("--exit", action="store_true", help="end the script once the report is written")
    add(
        "--max-events",
        type=_positive,
        default=_native.MAX_EVENTS,
        metavar="N",
        help="stop recording past this many events (%(default)s)",
    )
    add("script", nargs=argparse.REMAINDER, help="the script, and its own arguments")
    options = parser.parse_args(arguments)
    if options.script[:1] == ["--"]:
        del options.script[0]
    if not options.script:
        track.error("expected a script to run")
    if not os.path.isfile(options.script[0]):
        track.error(f"expected a script to run, but {options.script[0]!r} is not a file")
    options.output = options.output or [_output(f"{Path(options.script[0]).stem}.track.html")]
    return options


def _run(script: str) -> None:
    """`runpy` would change `sys.argv[0]`, and take `__main__` away from threads and `atexit`."""
    path = os.path.abspath(script)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    exec(loader.source_to_code(loader.get_data(path), path), vars(module))


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    script = options.script[0]
    sys.argv = options.script
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    with _Watch(options) as watch:
        try:
            _run(script)
        except SystemExit as ending:
            if ending.code:
                raise
    if not watch.is_written:
        raise SystemExit(1)
