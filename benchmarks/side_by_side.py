"""Rows that take long to compile: each gets ready in a process of its own, then all are timed in turn."""

from __future__ import annotations

import multiprocessing
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

Prepare = Callable[[str], Callable[[], str]]  # from a row's name to what times it, and gives its line


def lines_of(prepare: Prepare, names: Sequence[str]) -> Iterator[str]:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        ready, turn = manager.Barrier(len(names)), manager.Lock()
        for line in [pool.submit(_line_of, prepare, name, ready, turn) for name in names]:
            yield line.result()


def _line_of(prepare: Prepare, name: str, ready: threading.Barrier, turn: threading.Lock) -> str:
    try:
        measure = prepare(name)
    finally:
        ready.wait()
    with turn:
        return measure()
