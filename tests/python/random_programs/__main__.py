"""Checks a range of seeds or a saved program, and shrinks each failure to a few lines."""

import argparse
import collections
import functools
import gc
import multiprocessing
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from tqdm import tqdm

from .check import WAYS, Failure, Verdict, check
from .exported import EXPORT, check_export
from .generate import generate, generate_region
from .run import CALL_GROUPS, LAST_CALLS
from .shrink import shrink

SECONDS_UNTIL_HUNG = 120


@functools.cache
def worker():
    # finegrad is left to the child, as it uses no threads in a process forked after importing it.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    return ProcessPoolExecutor(1, context, initializer=gc.freeze)


def isolated(source, ways, groups=CALL_GROUPS):
    """Checks in another process, so that a crash or a hang is a failure like any other."""
    try:
        worker().submit(signal.alarm, SECONDS_UNTIL_HUNG)
        job = (check_export, source) if ways == [EXPORT] else (check, source, ways, groups)
        return worker().submit(*job).result()
    except BrokenProcessPool:
        worker.cache_clear()
    if len(ways) == 1:
        return Verdict(failure=Failure(ways[0], "crash or hang"))
    verdicts = (isolated(source, [way], groups) for way in ways)
    only_together = Verdict(failure=Failure(ways[-1], "crash or hang after the other ways"))
    return next((verdict for verdict in verdicts if verdict.failure), only_together)


def shrunk(source, failure, groups):
    """A smaller program that fails in the same manner, and its failure."""
    failures = {source: failure}

    def fails(candidate):
        found = failures[candidate] = isolated(candidate, [failure.way], groups).failure
        return found is not None and found.kind == failure.kind and not found.is_rounding

    source = shrink(source, fails)
    return source, failures[source]


def parse_options():
    parser = argparse.ArgumentParser("python -m tests.python.random_programs", description=__doc__)
    parser.add_argument("first", help="the first seed, or the file of a program")
    parser.add_argument("stop", nargs="?", type=int, help="one past the last seed")
    parser.add_argument("--ways", nargs="+", choices=[*WAYS, EXPORT], default=WAYS)
    parser.add_argument("--region", action="store_true", help="wrap each in a call that branches")
    parser.add_argument(
        "--brief",
        dest="groups",
        action="store_const",
        const=LAST_CALLS,
        default=CALL_GROUPS,
        help="compare only the last two calls, since PyTorch takes most of the time",
    )
    parser.add_argument("--no-shrink", action="store_true", help="only say how each program fails")
    parser.add_argument("--show", action="store_true", help="print the programs, and check nothing")
    return parser.parse_args()


def main():
    options = parse_options()
    if options.first.isdigit():
        first = int(options.first)
        names = range(first, options.stop or first + 1)
        source_of = generate_region if options.region else generate
    else:
        names, source_of = [Path(options.first)], Path.read_text
    tally = collections.Counter()
    for name in tqdm(names, leave=False, disable=None):
        source = source_of(name)
        if options.show:
            tqdm.write(f"# {name}\n{source}\n")
            continue
        verdict = isolated(source, options.ways, options.groups)
        failure = verdict.failure
        if failure and failure.is_rounding:
            tally["past the tolerance, by roundings that the program amplifies"] += 1
            tqdm.write(f"# {name} rounds otherwise under {failure.way}: {failure.kind}")
        elif failure:
            tally["failed"] += 1
            if not options.no_shrink:
                source, failure = shrunk(source, failure, options.groups)
            tqdm.write(f"# {name} fails under {failure}\n{'' if options.no_shrink else source}\n")
            sys.stdout.flush()
        elif verdict.rejection:
            tally["skipped"] += 1
        else:
            mode = ("replayed" if verdict.replayed else "eager") + ", by paths" * bool(
                verdict.paths
            )
            tally[f"agreed, {mode}" + (f": {verdict.reason}" if verdict.reason else "")] += 1
    for outcome, count in tally.most_common():
        print(f"{count:6} {outcome}")
    return 1 if tally["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
