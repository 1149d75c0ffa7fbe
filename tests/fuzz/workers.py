"""Checks programs in other processes, so that a hang, a crash or a ruined CUDA context costs one program."""

import gc
import multiprocessing
import multiprocessing.connection
import re
import time
from dataclasses import replace

from tests.fuzz import programs
from tests.fuzz.checking import Outcome, check
from tests.fuzz.dice import Dice


def retargeted(generate, target, dice):
    case = generate(dice)
    return replace(case, target=target or case.target)


def derived(generate, dice):
    """Every output starts as zeros, and so does an `inout`, which would have no gradient."""
    case = generate(dice)
    helpers, head, rest = case.source.rpartition("kernel fuzzed")
    rest = re.sub(r"\b(?:in)?out (\w+: \w+\[[^]]*\])(?! =)", r"out \1 = 0", rest)
    return replace(case, source=helpers + head + rest, is_derived=True)


def _serve(connection, backend, generate):
    gc.set_threshold(100_000)  # the compiler makes many objects, and little garbage
    while (seed := connection.recv()) is not None:
        connection.send(check(generate(Dice.seeded(seed)), backend))


class _Worker:
    def __init__(self, backend, generate):
        # Not `fork`: a CUDA context does not survive it.
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, backend, generate), daemon=True)
        self.process.start()
        theirs.close()

    def start(self, seed, timeout):
        self.seed, self.deadline = seed, time.monotonic() + timeout
        self.connection.send(seed)

    def outcome(self):
        """None while it is still at work."""
        if not self.connection.poll():
            return Outcome("failed", "timed out") if time.monotonic() > self.deadline else None
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            return Outcome("failed", "the process died")

    def stop(self):
        self.process.kill()
        self.process.join()


def outcomes(seeds, backend, jobs, timeout, generate=programs.generate):
    """Yields each seed with its Outcome, as they finish."""
    waiting, busy, idle = list(reversed(seeds)), [], []
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                busy.append(idle.pop() if idle else _Worker(backend, generate))
                busy[-1].start(waiting.pop(), timeout)
            patience = max(0, min(worker.deadline for worker in busy) - time.monotonic())
            multiprocessing.connection.wait([worker.connection for worker in busy], patience)
            for worker in list(busy):
                if (outcome := worker.outcome()) is None:
                    continue
                busy.remove(worker)
                if outcome.verdict == "failed" and not _leaves_a_sound_process(outcome, backend):
                    worker.stop()
                else:
                    idle.append(worker)
                yield worker.seed, outcome
    finally:
        for worker in busy + idle:
            worker.stop()


def _leaves_a_sound_process(outcome, backend):
    if backend == "gpu":
        return outcome.detail.startswith("wrong result")
    return outcome.detail not in ("timed out", "the process died")
