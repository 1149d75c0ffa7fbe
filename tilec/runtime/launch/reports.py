"""Decodes a call's report: prints its lines, and raises its first failed `assert`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilec import dtypes
from tilec.abi.plan import Message, Report
from tilec.reference.messages import failed_assertion, print_line

_WORD_BYTES = 8
HEADER_BYTES = Report.LOG * _WORD_BYTES  # must be zeros before the first launch


def deliver(report: Report, read: Callable[[int], np.ndarray]) -> None:
    """`read(n)` gives the report's first n bytes, after the last launch."""
    header = read(HEADER_BYTES).view(np.int64).tolist()
    end, failed = header[Report.USED], None
    if header[Report.FAILURE]:
        end, number = divmod(header[Report.FAILURE] - Report.FAILURE_BASE, len(report.messages))
        failed = report.messages[number]
    kept = min(end, Report.LOG_WORDS)
    log = read(HEADER_BYTES + kept * _WORD_BYTES).view(np.int64)[Report.LOG :]
    position = lines = 0
    while position < kept:
        message = report.messages[log[position]]
        values, position = _values(message, log, position + 1)
        if position <= kept:
            print_line(message.text, values)
            lines += 1
    if end > kept:
        dropped = header[Report.PRINTS] - lines
        print(
            f"[{dropped} more line{'s' * (dropped > 1)} dropped: a call has room for {kept} printed values]"
        )
    if failed:
        raise failed_assertion(failed.text, failed.place)


def _values(message: Message, log: np.ndarray, position: int) -> tuple[list[Any], int]:
    """A record's values, and where it ends; that is past the log's end if it was cut short."""
    values = []
    for name, rank in message.values:
        shape, start = log[position : position + rank].tolist(), position + rank
        position = start + math.prod(shape)
        if position > len(log):
            break
        dtype = dtypes.BY_NAME[name]
        values.append(log[start:position].astype(f"u{dtype.bytes}").view(dtype.numpy).reshape(shape))
    return values, position
