"""Runs a fuzzer's numbered cases, each from its own seed, and reports every distinct failure."""

import collections
import contextlib
import itertools
import os
import random
import re
import resource
import signal
import time
import traceback
from pathlib import Path

import pytest

SPARE_BYTES = 2 << 30  # that a process may allocate while it is fuzzed
HUNG_SECONDS = 20  # of this process's CPU time, in one case

# A fuzzer's test takes `long`: a few cases in `make test`, and ten minutes of them in `make soak`.
LONG_SECONDS = float(os.environ.get("LLMC_FUZZ_SECONDS", 600))
quick_and_long = pytest.mark.parametrize(
    "long", [False, pytest.param(True, marks=[pytest.mark.soak, pytest.mark.timeout(3600)])], ids=["quick", "long"]
)


class Hung(BaseException):
    """Not an Exception, so that the code under test cannot catch it."""


@contextlib.contextmanager
def memory_cap(pid):
    taken = int(re.findall(r"VmData:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) << 10
    before = resource.prlimit(pid, resource.RLIMIT_DATA)
    resource.prlimit(pid, resource.RLIMIT_DATA, (taken + SPARE_BYTES, before[1]))
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_DATA, before)


@contextlib.contextmanager
def _watchdog():
    def ring(*_):
        raise Hung

    before = signal.signal(signal.SIGPROF, ring)
    signal.setitimer(signal.ITIMER_PROF, HUNG_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def run_cases(case, count, long):
    """`case` takes a `random.Random` and returns its outcome, or raises. Gives how often each outcome came."""
    outcomes, failures, began = collections.Counter(), {}, time.monotonic()
    numbers = itertools.takewhile(lambda _: time.monotonic() < began + LONG_SECONDS, itertools.count())
    for number in numbers if long else range(count):
        try:
            with _watchdog():
                outcomes[case(random.Random(number))] += 1
        except (KeyboardInterrupt, pytest.fail.Exception):
            raise
        except BaseException as error:  # a panic in Rust is no Exception either
            place = tuple(traceback.extract_tb(error.__traceback__)[-1][:2])
            report = f"Case {number}: {''.join(traceback.format_exception(error, limit=-4, chain=False))[-2500:]}"
            if failures.setdefault((type(error), place, re.sub(r"\d+", "", str(error))[:40]), report) is report:
                print(report, flush=True)  # at once, since the run may have minutes to go
    print(f"\n{outcomes.total()} cases in {time.monotonic() - began:.0f} s: {dict(sorted(outcomes.items()))}")
    if failures:
        pytest.fail("\n".join(failures.values()), pytrace=False)
    return outcomes
