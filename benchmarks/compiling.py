"""Compilation: all rows at once ahead of the timing, and one from cold for the rows that time it."""

from __future__ import annotations

import dataclasses
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import tilec
from benchmarks.ahead import Ahead
from benchmarks.case import EXAMPLES, TRITON, Case, Data, Rows
from benchmarks.checkouts import compile_with
from tilec import survey
from tilec.abi.plan import Compiled
from tilec.abi.variant import Variant
from tilec.api.compile_cache import KernelCache
from tilec.cost import picking

Binary = tuple[Variant, Compiled]
COLD_ROUNDS = 3


def _binary(row: Callable[[Data], Case], data: Data, target: str, tree: Path | None) -> Compiled:
    torch.set_num_threads(1)
    case = row(data)
    kernel = case.kernel.using(target=case.kernel.options.target or target)
    if tree:
        return compile_with(tree, kernel, case.arguments, case.keywords)
    return kernel.compile(*case.arguments, **case.keywords)


def _estimated_seconds(row: Callable[[Data], Case], data: Data, target: str) -> float | None:
    torch.set_num_threads(1)
    case = row(data)
    kernel = case.kernel.using(target=case.kernel.options.target or target)
    launches = [launch for launch in kernel.explain(*case.arguments, **case.keywords).launches if launch.runs]
    known = [launch.runs * launch.estimated_seconds for launch in launches if launch.estimated_seconds]
    return sum(known) if len(known) == len(launches) else None


class Binaries:
    """Starts to compile each row: with this checkout, and with the one that it is timed `against`, if any."""

    def __init__(
        self,
        rows: Rows,
        data: Data,
        target: str,
        folder: Path,
        patience: float,
        against: Path | None = None,
        estimates: bool = False,
    ) -> None:
        self.against = against
        tasks: dict[tuple[str, Path | str | None], Callable[[], object]] = {}
        for name, row in rows.items():
            tasks |= {(name, tree): partial(_binary, row, data, target, tree) for tree in (None, against)}
            tasks |= {(name, "estimate"): partial(_estimated_seconds, row, data, target)} if estimates else {}
        self._order, self._ahead = list(tasks), Ahead(list(tasks.values()), folder, patience)

    def estimated_seconds(self, name: str) -> float | None:
        """By `explain`, if that was asked for, and it needs no tensor's contents."""
        found = (name, "estimate") in self._order and self._ahead.result(
            self._order.index((name, "estimate"))
        )
        return found if isinstance(found, float) else None

    def running(self, name: str, case: Case, tree: Path | None = None) -> Case:
        """The case with a kernel of its own, whose calls run that checkout's binary."""
        compiled = self._ahead.result(self._order.index((name, tree)))
        if isinstance(compiled, str):
            raise RuntimeError(f"{tree or 'this checkout'} does not compile it: {compiled}")
        options = dataclasses.replace(case.kernel.options, pipeline=None)  # the binary has been through it
        kernel = tilec.Kernel(KernelCache(case.kernel.kernel_cache.program, case.kernel.name), options)
        instance, variant = kernel.specialize(case.arguments, case.keywords)
        instance.adopt(variant, compiled)
        if kernel.compile(*case.arguments, **case.keywords) is not compiled:
            raise RuntimeError("the call would not run the binary that was compiled for it")
        return dataclasses.replace(case, kernel=kernel)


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
        for remembered in (survey._menus, picking._shortlist):  # or only the first round would choose tiles
            remembered.cache_clear()
        tilec.load(EXAMPLES / f"{name}.tile")[name].using(tuning=False).compile(
            *case.arguments, **case.keywords
        )

    return _cold_seconds(compile, "TILEC_CACHE_DIR")


def triton_cold_seconds(case: Case) -> float:
    first_setting = case.others[TRITON]()[0]
    return _cold_seconds(lambda: first_setting(*case.arguments, compile_only=True), "TRITON_CACHE_DIR")
