"""Compilation: all rows at once ahead of the timing, and one from cold for the rows that time it."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from unittest import mock

import torch

import tilec
from benchmarks.case import EXAMPLES, TRITON, Case, Data
from benchmarks.table import ROWS
from tilec.abi.plan import Compiled
from tilec.abi.variant import Variant

Binary = tuple[Variant, Compiled]
COLD_ROUNDS = 3


def _binary(name: str, data: Data, target: str) -> Binary:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", tilec.TileWarning)  # the table shows spills
    case = ROWS[name](data)
    kernel = case.kernel.using(target=case.kernel.options.target or target)
    _, variant = kernel.specialize(case.arguments, case.keywords)
    return variant, kernel.compile(*case.arguments, **case.keywords)


def compile_ahead(names: Sequence[str], data: Data, target: str, patience: float) -> dict[str, Binary]:
    """In processes, since the compiler is Python. A row that fails here does so again when it is measured."""
    binaries = {}
    workers = max(1, min(len(names), len(os.sched_getaffinity(0)), 16))
    deadline = time.monotonic() + patience
    with multiprocessing.get_context("fork").Pool(workers) as pool:  # forked, to import PyTorch only once
        pending = {name: pool.apply_async(_binary, (name, data, target)) for name in names}
        for name, result in pending.items():
            with contextlib.suppress(Exception):
                binaries[name] = result.get(max(0, deadline - time.monotonic()))
    return binaries


def adopt(case: Case, binary: Binary) -> None:
    instance, _ = case.kernel.specialize(case.arguments, case.keywords)
    instance.adopt(*binary)


def _cold_seconds(compile: Callable[[], object], cache_variable: str) -> float:
    """Each round has an empty cache. One more comes first, to warm the process."""
    samples = []
    for _ in range(1 + COLD_ROUNDS):
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, {cache_variable: cache}):
            start = time.perf_counter()
            compile()
            samples.append(time.perf_counter() - start)
    return statistics.median(samples[1:])


def our_cold_seconds(case: Case) -> float:
    """From the source text to machine code."""

    def compile() -> None:
        name = case.kernel.name
        tilec.load(EXAMPLES / f"{name}.tile")[name].using(tuning=False).compile(
            *case.arguments, **case.keywords
        )

    return _cold_seconds(compile, "TILEC_CACHE_DIR")


def triton_cold_seconds(case: Case) -> float:
    first_setting = case.others[TRITON]()[0]
    return _cold_seconds(lambda: first_setting(*case.arguments, compile_only=True), "TRITON_CACHE_DIR")
